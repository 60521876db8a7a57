"""Sending a run to TensorBoard, Weights & Biases, MLflow or an object of the user's."""
