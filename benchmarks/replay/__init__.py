"""The speed of SAC and DQN, beside their peers."""
