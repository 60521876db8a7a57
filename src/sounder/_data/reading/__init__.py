"""Reading logs as people keep them, into trajectories."""
