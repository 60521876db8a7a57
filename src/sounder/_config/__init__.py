"""Settings, and how they are read from Python, flags and files."""
