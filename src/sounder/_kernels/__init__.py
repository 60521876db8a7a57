"""Compiled hot loops. Arrays in, arrays out: no kernel allocates, and none checks its indices."""
