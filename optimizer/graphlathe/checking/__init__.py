"""Makes inputs, and compares a result with the upload on them."""
