"""Each kernel is a Python function that writes the loops of one step."""
