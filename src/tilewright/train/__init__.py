"""Optimisers, and the step that trains with them."""
