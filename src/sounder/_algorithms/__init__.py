"""What the update is: one short file for each algorithm. Nothing here knows about processes."""
