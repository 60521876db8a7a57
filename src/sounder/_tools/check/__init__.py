"""`sounder check`: faults of an environment that would waste a long run."""
