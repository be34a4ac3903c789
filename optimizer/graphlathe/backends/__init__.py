"""A folder for each back end. Its `load` runs a result, and its `build` makes one."""
