"""A network is a graph: its operations, their derivatives, and the graphs that `Model` and `Loss` describe."""
