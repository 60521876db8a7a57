"""What is collected, and what is measured of it."""
