"""The GPU back end beside cuBLAS, PyTorch and transformers. Only the worker imports them."""
