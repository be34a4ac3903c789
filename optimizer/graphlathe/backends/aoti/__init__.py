"""Native code from AOTInductor."""
