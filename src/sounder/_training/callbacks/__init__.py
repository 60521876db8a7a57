"""All that a run does beside learning, one callback in each file."""
