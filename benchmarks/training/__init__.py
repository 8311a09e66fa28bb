"""Training, convolutions and fused chains, beside PyTorch and ONNX Runtime."""
