"""PyTorch: one function as an operation, and a back end for `torch.compile`."""
