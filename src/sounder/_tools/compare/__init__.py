"""`sounder.compare`: several players on the same episodes."""
