"""Bridges to other languages and frameworks."""
