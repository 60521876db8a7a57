"""Agents that read lists and graphs, on problems larger than those they were trained on."""
