"""The editable graph, and the way into and out of it."""
