"""The returns that each algorithm reaches."""
