"""The activation functions, by the names that transformers' configs give them."""

from collections.abc import Callable
from functools import partial

from tilewright import lang as tw
from tilewright.lang import Tensor
from tilewright.models.config import Config

Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    "relu": tw.relu,
    "tanh": tw.tanh,
    **dict.fromkeys(("silu", "swish"), tw.silu),
    **dict.fromkeys(("gelu", "gelu_python"), tw.gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(tw.gelu, approximate="tanh")
    ),
}


def activation(config: Config, setting: str, default: str) -> Activation:
    config.require(setting, *ACTIVATIONS)
    return ACTIVATIONS[config.text(setting, default)]
