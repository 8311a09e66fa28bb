"""The frequencies of rotary position embeddings, with the scalings that stretch a context.

A frequency is multiplied by positions in the thousands, and its last bit with it. So the steps
here round to float32 where transformers' do, even where one step in float64 would be more exact.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright import lang as tw
from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.config import REQUIRED, Config


class Rope(NamedTuple):
    frequencies: np.ndarray  # the radians per position of each pair of channels
    factor: float

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cos and sin that `tw.rope` takes."""
        angles = positions[:, None] * self.frequencies
        return tw.cos(angles) * self.factor, tw.sin(angles) * self.factor


def rope_frequencies(config: Config, head_size: int) -> Rope:
    rope = _settings(config)
    if head_size % 2:
        raise ModelError(f"config.json gives heads of {head_size} channels; RoPE needs pairs")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    # NumPy's float32 power differs between processors; rounding from float64 does not.
    powers = np.power(np.float32(_theta(rope)), exponents, dtype=np.float64).astype(np.float32)
    return Rope(*_SCALINGS[rope.text("rope_type")](rope, powers))


def context_length(config: Config) -> int:
    """The positions that the model supports.

    Linear and YaRN scaling stretch the trained length by their factor, whether or not
    max_position_embeddings says so. Llama 3's factor is no such promise.
    """
    rope = _settings(config)
    stated = rope.integer("max_position_embeddings")
    if rope.text("rope_type") not in ("linear", "yarn"):
        return stated
    return max(stated, int(_trained_length(rope) * _positive(rope, "factor", 1.0)))


def _settings(config: Config) -> Config:
    """Gather every spelling of the settings in one place, with transformers' precedence."""
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(section, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ModelError(f"config.json sets {section} to something other than one set of settings")
    values = {
        "rope_type": Config(given).get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        **{name: value for name, value in given.items() if value is not None},
        "max_position_embeddings": config.integer("max_position_embeddings", 2048),
    }
    if trained := config.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = trained
    rope = Config(values)
    rope.require("rope_type", *_SCALINGS)
    rope.require("partial_rotary_factor", 1)
    return rope


def _positive(rope: Config, name: str, default: float = REQUIRED) -> float:
    value = rope.number(name, default)
    if value <= 0:
        raise ModelError(f"config.json sets {name}={value}, but RoPE needs it above zero")
    return value


def _theta(rope: Config) -> float:
    return _positive(rope, "rope_theta", 10000.0)


def _trained_length(rope: Config) -> int:
    return rope.integer("original_max_position_embeddings", rope.integer("max_position_embeddings"))


def _default(rope: Config, powers: np.ndarray) -> tuple[np.ndarray, float]:
    return 1 / powers, 1.0


def _linear(rope: Config, powers: np.ndarray) -> tuple[np.ndarray, float]:
    return 1 / powers / _positive(rope, "factor"), 1.0


def _llama3(rope: Config, powers: np.ndarray) -> tuple[np.ndarray, float]:
    """Slow the waves that are long beside the trained length, keep the short, blend the rest."""
    factor, trained = _positive(rope, "factor"), _trained_length(rope)
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    original = 1 / powers
    # PyTorch divides a number by a tensor as a reciprocal and a product.
    wavelengths = 1 / original * (2 * math.pi)
    scaled = np.where(wavelengths > trained / low, original / factor, original)
    if high > low:
        kept = (1 / wavelengths * trained - low) / (high - low)
        between = (wavelengths >= trained / high) & (wavelengths <= trained / low)
        scaled = np.where(between, (1 - kept) * original / factor + kept * original, scaled)
    return scaled, 1.0


def _yarn(rope: Config, powers: np.ndarray) -> tuple[np.ndarray, float]:
    """Blend by how often each pair turns within the trained length, and sharpen attention."""
    trained, head_size = _trained_length(rope), 2 * len(powers)
    factor = _positive(rope, "factor", rope.integer("max_position_embeddings") / trained)

    def pair_that_turns(setting: str, usual: float) -> float:
        turns = _positive(rope, setting) if rope.get(setting) else usual
        return head_size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(_theta(rope)))

    def sharpening(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    ramp = (np.arange(len(powers), dtype=np.float32) - first) / (last - first or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    frequencies = 1 / (factor * powers) * (1 - kept) + 1 / powers * kept

    above, below = rope.number("mscale", 0.0), rope.number("mscale_all_dim", 0.0)
    implied = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    return frequencies, rope.number("attention_factor", implied)


_SCALINGS: dict[str, Callable[[Config, np.ndarray], tuple[np.ndarray, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
