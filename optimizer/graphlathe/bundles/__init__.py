"""Manifests, flat signatures and calling."""
