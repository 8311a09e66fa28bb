"""Tilewright beside its peers and the hardware's limits. README.md has the commands."""
