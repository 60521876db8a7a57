"""How algorithms are run: what one declares, the learner, the steps that a loss sees, and the sources of those."""
