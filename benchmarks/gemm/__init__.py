"""Matrix products beside NumPy, PyTorch, oneDNN, ONNX Runtime and SciPy."""
