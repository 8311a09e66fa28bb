"""PyTorch models through `torch.compile`, and the cost of a call through each bridge."""
