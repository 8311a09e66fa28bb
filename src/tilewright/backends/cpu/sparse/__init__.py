"""Products of a compressed sparse matrix and a dense one. Start reading at `product.py`."""
