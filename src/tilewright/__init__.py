"""Run transformer models at the hardware's limit, from pure Python."""
