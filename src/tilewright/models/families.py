"""The families that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.models.base import Family
from tilewright.models.config import Config
from tilewright.models.llama import Llama

FAMILIES: dict[str, Callable[[Config], Family]] = {
    "llama": Llama,
}


def family_for(config: Config) -> Family:
    name = config.text("model_type")
    if name not in FAMILIES:
        raise ModelError(
            f"the architecture {name!r} is not supported; Tilewright runs {', '.join(FAMILIES)}"
        )
    config.require("quantization_config")
    config.require("auto_map")  # the checkpoint's own code would define the model
    return FAMILIES[name](config)
