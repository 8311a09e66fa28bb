"""`matmul` and its kin on a GPU. Importing any of it needs the `gpu` extra."""
