"""The algorithm "auto": several trainers take turns on one budget, and the best agent is kept."""
