"""The object that `tw.load` returns."""

import warnings

from tilewright.api.encoding import Encoding
from tilewright.api.generating import Generating
from tilewright.api.generation import Generation, Stream
from tilewright.errors import TruncationWarning

__all__ = ["Generation", "Model", "Stream"]


class Model(Generating, Encoding):
    """A model with its tokenizer. Safe across threads and forks.

    `abilities` lists the methods that work on it. The others raise an error that lists them.
    """

    def warm_up(self) -> None:
        """Compile, and read from disk, whatever a first call would."""
        if "generate" in self.abilities:
            self.generate([0], max_new_tokens=2, logprobs=1, do_sample=True, num_beams=1)
            return
        with warnings.catch_warnings(action="ignore", category=TruncationWarning):
            for text in ("Hello", "a b c d e f g h i j k l"):  # int8 takes short texts another way
                self.embed(text) if "embed" in self.abilities else self.classify(text)
