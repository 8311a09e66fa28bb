"""What every loaded model has, whatever it can do."""

from collections.abc import Sequence
from typing import NoReturn

from tilewright.errors import InputError


class Loaded:
    def __init__(
        self,
        name: str,
        precision: str | None,
        max_context: int,
        weight_bytes: int,
        abilities: Sequence[str],
    ) -> None:
        self.name, self.precision = name, precision
        self.max_context = max_context  # tokens in one sequence
        self.weight_bytes = weight_bytes  # as prepared for the kernels
        self.abilities = tuple(abilities)  # the methods that work on this model

    def require(self, ability: str) -> None:
        """Refuse, naming what the model can do, unless this is among its `abilities`."""
        if ability not in self.abilities:
            raise InputError(
                f"{self.name} does not support {ability}; it supports {', '.join(self.abilities)}"
            )

    def __reduce__(self) -> NoReturn:
        # Pickling would first copy the whole KV budget, which is most of the machine's memory.
        raise TypeError(
            "a Model cannot be pickled or copied: call tw.load in each process, "
            "which shares the weights, or pass a list of prompts to generate"
        )

    def __repr__(self) -> str:
        return f"Model({self.name!r}, precision={self.precision!r}, max_context={self.max_context})"
