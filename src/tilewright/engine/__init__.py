"""Scheduling, KV pages and sampling. It knows token ids, not architectures."""
