"""Sounder's speed beside its peers'."""
