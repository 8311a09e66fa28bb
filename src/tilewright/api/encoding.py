"""The methods of a model that reads whole texts."""

from tilewright.api.loaded import Loaded


class Encoding(Loaded):
    """An encoder with its tokenizer."""
