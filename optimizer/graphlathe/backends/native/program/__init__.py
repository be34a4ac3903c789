"""Turns steps into a program: stages, one arena, threads and the C interface."""
