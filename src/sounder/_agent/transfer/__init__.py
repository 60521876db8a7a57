"""Carrying a saved agent into a new one whose spaces, agents or algorithm differ."""
