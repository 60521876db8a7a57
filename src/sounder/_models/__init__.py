"""Networks as graphs: the layers that a `Model` describes, declared heads, distributions, and the user's modules."""
