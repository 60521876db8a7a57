"""Findings: why a run is not learning, read from its settings and metrics."""
