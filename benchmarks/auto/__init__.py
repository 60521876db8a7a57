"""Does "auto" find the best algorithm in a minute? See `__main__`."""
