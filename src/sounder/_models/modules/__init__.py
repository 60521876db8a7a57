"""The user's PyTorch modules as part of a graph. Importing anything here imports PyTorch."""
