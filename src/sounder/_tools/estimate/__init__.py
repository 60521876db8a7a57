"""Estimating a player's return from a log, by fitted Q evaluation."""
