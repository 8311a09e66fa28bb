"""The families that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable
from typing import Any, Protocol

from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.batch import Batch
from tilewright.models.config import Config
from tilewright.models.llama import Llama


class Decoder(Protocol):
    vocabulary: int
    context: int
    layers: int
    kv_heads: int
    head_size: int

    def parameters(self) -> Any:
        """A tree of tuples and lists whose leaves are `Weight`s."""

    def forward(self, w: Any, batch: Batch[Tensor], cache: Tensor) -> tuple[Tensor, Tensor]: ...


FAMILIES: dict[str, Callable[[Config], Decoder]] = {"llama": Llama}


def decoder_for(config: Config) -> Decoder:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise ModelError(
            f"the architecture {family!r} is not supported; Tilewright runs {', '.join(FAMILIES)}"
        )
    config.require("quantization_config")
    config.require("auto_map")  # the checkpoint's own code would define the model
    return FAMILIES[family](config)
