"""Our own CPU code: graph, then steps, then a schedule and a memory plan, then machine code."""
