"""The families that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.models.base import Family
from tilewright.models.bert import Bert
from tilewright.models.config import Config
from tilewright.models.llama import Llama
from tilewright.models.t5 import T5

FAMILIES: dict[str, Callable[[Config], Family]] = {
    "llama": Llama,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "distilbert", "mpnet"), Bert),
    "t5": T5,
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
