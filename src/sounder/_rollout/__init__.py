"""The one collector that serves every algorithm, and evaluation."""
