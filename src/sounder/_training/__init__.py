"""One run from start to end: settling its settings, the loop, metrics, signals and the display."""
