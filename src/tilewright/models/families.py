"""The families that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.models.base import Family
from tilewright.models.bert import Bert
from tilewright.models.config import Config
from tilewright.models.gemma3 import Gemma3, MultimodalGemma3
from tilewright.models.gpt2 import Gpt2
from tilewright.models.llama import Llama, Mistral, Qwen2, Qwen3
from tilewright.models.mixtures import Mixtral, Qwen3Moe
from tilewright.models.t5 import T5

FAMILIES: dict[str, Callable[[Config], Family]] = {
    "gemma3": MultimodalGemma3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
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
