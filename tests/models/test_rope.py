import copy

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tilewright.errors import ModelError
from tilewright.models.config import Config
from tilewright.models.rope import context_length, rope_frequencies

TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 2048}

SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"type": "linear", "factor": 2},
    LLAMA3 | {TRAINED: 4096},
    LLAMA3 | {TRAINED: 100, "factor": 6.0, "low_freq_factor": 1.5},
    YARN,
    {"type": "yarn", "factor": 2.5},
    YARN | {"factor": None},
    YARN | {"attention_factor": 0.9},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.707, "mscale_all_dim": 0},
    YARN | {"beta_fast": 16.0, "beta_slow": 2.0},
    YARN | {"truncate": False},
    YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 4},
]
CONFIGS = [
    {},
    {"rope_theta": 100000, "rope_scaling": None},
    {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e6}, "partial_rotary_factor": 1.0},
    {"rope_scaling": SCALINGS[1], "rope_parameters": YARN},
    {"rope_scaling": YARN, TRAINED: 512},
    *({"rope_theta": 5e5, "rope_scaling": scaling} for scaling in SCALINGS),
    *({"rope_parameters": scaling | {"rope_theta": 1e4}} for scaling in SCALINGS),
]


@pytest.mark.parametrize("values", CONFIGS)
@pytest.mark.parametrize("head_size", [10, 64, 80, 128])
def test_frequencies_match_transformers(values, head_size):
    values = values | {"max_position_embeddings": 8192, "head_dim": head_size}
    reference = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(values)))
    expected = reference.inv_freq.numpy()
    frequencies, factor = rope_frequencies(Config(values), head_size)
    assert frequencies.dtype == np.float32
    assert factor == pytest.approx(reference.attention_scaling, rel=1e-12)
    # PyTorch's vectorised power is now and then one bit from the correctly rounded one.
    np.testing.assert_array_max_ulp(frequencies, expected, maxulp=3)
    assert np.count_nonzero(frequencies != expected) <= 1 + head_size // 32


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, '"dynamic", which Tilewright'),
        ({"rope_parameters": {"rope_type": "spiral"}}, '"spiral", which Tilewright'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor=0.25"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear"}}, "does not set factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor=0"),
        ({"rope_theta": -1}, "rope_theta=-1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(values, cause):
    with pytest.raises(ModelError, match=cause):
        rope_frequencies(Config(values), 64)


def test_an_odd_head_size_is_refused():
    with pytest.raises(ModelError, match="heads of 7 channels"):
        rope_frequencies(Config({}), 7)


@pytest.mark.parametrize(
    ("stated", "scaling", "length"),
    [
        (None, None, 2048),
        (4096, {"type": "linear", "factor": 2.0}, 8192),
        (2048, YARN, 8192),
        (8192, YARN, 8192),
        (10000, YARN, 10000),
        (131072, LLAMA3 | {TRAINED: 8192}, 131072),
    ],
)
def test_context_length(stated, scaling, length):
    config = Config({"max_position_embeddings": stated, "rope_scaling": scaling})
    assert context_length(config) == length
