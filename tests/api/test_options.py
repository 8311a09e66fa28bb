import json
import math

import numpy as np
import pytest

from tilewright.api.options import read_defaults, resolve
from tilewright.errors import InputError, ModelError

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
GREEDY = {"temperature": 0.6, "top_p": 0.9}


@pytest.mark.parametrize(
    ("defaults", "options", "expected"),
    [
        ({}, {}, (0, 0, 1)),
        ({}, {"temperature": 0.5}, (0.5, 0, 1)),
        ({}, {"do_sample": True}, (1, 0, 1)),
        ({}, {"do_sample": False, "temperature": 0.5}, (0, 0, 1)),
        (GREEDY, {}, (0, 0, 1)),
        (GREEDY, {"top_k": 5}, (1, 5, 1)),
        (GREEDY, {"top_p": 0.5}, (1, 0, 0.5)),
        (GREEDY, {"do_sample": True}, (0.6, 0, 0.9)),
        (SAMPLING, {"temperature": None}, (0.6, 0, 0.9)),
        (SAMPLING, {"top_k": 5}, (0.6, 5, 0.9)),
        (SAMPLING, {"temperature": 0}, (0, 0, 0.9)),
        (SAMPLING, {"do_sample": False}, (0, 0, 1)),
    ],
)
def test_options_are_laid_over_the_checkpoints_defaults(defaults, options, expected):
    sampling, _ = resolve(options, defaults)
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == expected


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_new_tokens": [0, -1, 1.5, "3", True],
        "temperature": [-1, math.nan, math.inf, "hot"],
        "top_k": [-1, 0.5],
        "top_p": [-0.1, 1.1, math.nan],
        "seed": [1.5],
        "stop": ["", [""], [3]],
        "do_sample": ["yes"],
        "ignore_eos": ["no"],
        "eos_token_id": ["2", [1, None]],
        "logit_bias": [[1], {"1": 1}, {1: math.nan}, {1: math.inf}],
        "repetition_penalty": [0, -1, 1e-40],
        "presence_penalty": [math.nan, "1"],
        "frequency_penalty": [math.inf],
        "no_repeat_ngram_size": [-1, 10**9],
        "min_new_tokens": [-1],
        "min_length": [0.5],
        "logprobs": [-1, True, 10**9],
        "num_beams": [0, 10**9],
        "length_penalty": [1000, math.nan],
        "early_stopping": [1, "always"],
        "num_return_sequences": [0, 10**9],
        "prompt_lookup_num_tokens": [-1, False],
    }.items(),
)
def test_bad_values_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=f"^{name} must be "):
            resolve({name: value}, {})


def test_numpys_values_are_as_good_as_pythons():
    plain = {"do_sample": True, "stop": ["a", "b"], "eos_token_id": [1, 2], "suppress_tokens": [3]}
    assert resolve({name: np.array(value)[()] for name, value in plain.items()}, {}) == resolve(
        plain, {}
    )


def test_unknown_and_unsupported_options_are_refused_by_name():
    with pytest.raises(InputError, match="'max_tokens': did you mean max_new_tokens"):
        resolve({"max_tokens": 3}, {})
    with pytest.raises(InputError, match=r"^guidance_scale=4 is not supported$"):
        resolve({"guidance_scale": 4}, {})


def test_a_checkpoints_unsupported_setting_is_refused_only_where_it_matters():
    with pytest.raises(ModelError, match=r"groups=4 is not supported; remove it .*_groups=1"):
        resolve({}, {"num_beams": 4, "num_beam_groups": 4})
    resolve({"num_beam_groups": 1}, {"num_beams": 4, "num_beam_groups": 4})
    resolve({"num_beams": 1}, {"num_beams": 4, "num_beam_groups": 4})
    with pytest.raises(ModelError, match="typical_p"):
        resolve({}, SAMPLING | {"typical_p": 0.1})
    resolve({"temperature": 0}, SAMPLING | {"typical_p": 0.1})


def test_defaults_come_from_the_generation_config_or_else_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 1, "seed": 3}))
    sampling, _ = resolve({}, read_defaults(tmp_path))
    assert (sampling.end_tokens, sampling.seed) == ({1}, None)

    config = {"eos_token_id": [2, 3], "stop_strings": "x", "max_length": 20, "top_k": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    sampling, stops = resolve({}, read_defaults(tmp_path))
    assert (sampling.end_tokens, sampling.max_new_tokens, stops) == ({2, 3}, None, ("x",))


def test_a_multimodal_configs_text_part_gives_defaults(tmp_path):
    config = {"eos_token_id": None, "text_config": {"eos_token_id": 5}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_defaults(tmp_path)["eos_token_id"] == 5


def test_a_search_that_would_fill_the_context_needs_a_limit():
    endless = {"num_beams": 4, "early_stopping": "never"}
    with pytest.raises(InputError, match="needs max_new_tokens"):
        resolve(endless, {})
    for bound in ({"max_new_tokens": 9}, {"length_penalty": 0}):
        assert resolve(endless | bound, {})[0].early_stopping == "never"


def test_several_sequences_need_enough_beams_or_sampling():
    with pytest.raises(InputError, match="needs num_beams=3 or more or sampling"):
        resolve({"num_return_sequences": 3}, {})
    with pytest.raises(InputError, match=r"needs num_beams=3 or more$"):
        resolve({"num_return_sequences": 3, "num_beams": 2}, SAMPLING)
    assert resolve({"num_return_sequences": 3}, SAMPLING)[0].num_return_sequences == 3
    checkpoint = {"num_beams": 4, "num_return_sequences": 4}
    assert resolve({"num_beams": 1}, checkpoint)[0].num_return_sequences == 1


def test_min_new_tokens_overrules_min_length_unless_only_that_is_the_callers():
    def minima(options, defaults):
        sampling, _ = resolve(options, defaults)
        return sampling.min_new_tokens, sampling.min_length

    assert minima({"min_new_tokens": 0}, {"min_length": 30}) == (0, 0)
    assert minima({"min_new_tokens": 2, "min_length": 30}, {}) == (2, 0)
    assert minima({"min_length": 30}, {"min_new_tokens": 2}) == (0, 30)
