"""How observations, actions and feedback are laid out as numbers."""
