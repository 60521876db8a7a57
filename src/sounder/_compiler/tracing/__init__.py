"""Turning the user's PyTorch code into values of a graph, by watching it run. Importing `tracer` imports PyTorch."""
