"""`sounder.compile`: a function of the user's own training loop, traced into a graph and played as a tape."""
