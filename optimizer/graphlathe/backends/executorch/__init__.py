"""`.pte` files, lowered to XNNPACK and run by ExecuTorch."""
