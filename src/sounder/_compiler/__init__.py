"""Graphs of operations, their derivatives, tracing PyTorch into them, engines and optimizers. It knows no RL."""
