"""Paired timing, and choices by it."""
