"""What users can name in options. Plain data, so that the API needs no torch."""
