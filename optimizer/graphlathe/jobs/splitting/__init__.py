"""Builds, checks and times the `split` format."""
