"""One graph for lists of every length, from traces at a few lengths."""
