"""`sounder.compile` against eager PyTorch, on the same training loops."""
