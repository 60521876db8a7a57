"""Tree search: AlphaZero on connect four, and a Planner on tours."""
