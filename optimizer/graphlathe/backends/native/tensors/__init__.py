"""Tensors as expressions of their indices, so that a view is only an address."""
