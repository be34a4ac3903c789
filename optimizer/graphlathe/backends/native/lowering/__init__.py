"""Turns a graph into steps, and decides what each one fuses."""
