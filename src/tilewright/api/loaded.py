"""What every loaded model has, whatever it can do."""

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, NoReturn

from tilewright.errors import InputError

if TYPE_CHECKING:
    from tilewright.api.parallel.team import Team


class Loaded:
    device = "cpu"
    ranks: Team | None = None  # if it is on several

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
        self._reasons: dict[str, str] = {}  # for lacking an ability that one would expect

    def require(self, ability: str, among: Container[str] | None = None) -> None:
        """Refuse unless this is one of the `abilities`, and name them, or those `among` some."""
        if ability not in self.abilities:
            offered = ", ".join(each for each in self.abilities if among is None or each in among)
            reason = f", as {self._reasons[ability]}" if ability in self._reasons else ""
            raise InputError(
                f"{self.name} does not support {ability}{reason}; it supports {offered}"
            )

    def _no_tokenizer(self, consequence: str) -> InputError:
        return InputError(
            f"{self.name} has no tokenizer.json, {consequence}; transformers "
            "writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )

    def __reduce__(self) -> NoReturn:
        # Pickling would first copy the whole KV budget, which is most of the machine's memory.
        raise TypeError(
            "a Model cannot be pickled or copied: call tw.load in each process, "
            "which shares the weights, or pass a list of prompts to generate"
        )

    def __repr__(self) -> str:
        return f"Model({self.name!r}, precision={self.precision!r}, max_context={self.max_context})"
