"""The passes. They share the helpers of the library, and never import each other."""
