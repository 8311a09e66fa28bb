"""The object that `tw.load` returns."""

from tilewright.api.encoding import Encoding
from tilewright.api.generating import Generating
from tilewright.api.generation import Generation, Stream

__all__ = ["Generation", "Model", "Stream"]


class Model(Generating, Encoding):
    """A model with its tokenizer. Safe across threads and forks.

    `abilities` lists the methods that work on it. The others raise an error that lists them.
    """
