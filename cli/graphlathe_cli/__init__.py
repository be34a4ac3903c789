"""The `graphlathe` command."""
