"""Importing a model of Stable-Baselines3 as an agent."""
