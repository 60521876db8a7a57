"""The speed of compiled environments."""
