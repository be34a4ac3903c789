"""Workers: they claim jobs and run each in its own subprocess."""
