"""An engine runs a graph: compiled, as a tape of kernels, or on PyTorch."""
