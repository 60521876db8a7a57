"""The engine that plays a graph as a tape of kernels, compiled once for all graphs."""
