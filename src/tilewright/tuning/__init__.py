"""Whatever times kernels."""
