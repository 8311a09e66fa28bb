"""PyTorch's operations, written in the language. `table.py` lists them all."""
