"""Stock PyTorch, operator by operator."""
