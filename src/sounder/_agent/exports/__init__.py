"""An agent as C, NumPy or ONNX: `step.py` describes `act` as one graph, and a printer for each language spells it."""
