"""Plain ATen for converters."""
