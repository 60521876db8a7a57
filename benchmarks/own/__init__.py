"""The speed of networks and losses that a user writes in PyTorch."""
