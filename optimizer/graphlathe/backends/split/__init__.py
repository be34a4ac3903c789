"""A program in partitions, each on its own runtime."""
