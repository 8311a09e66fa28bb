"""Every decoder family, as a small random model with awkward widths, against transformers."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from llamas import (
    TINY,
    divergence,
    edit_config,
    reference,
    reference_greedy,
    reference_logits,
    save_model,
)
from safetensors.torch import load_file, save_file
from support import relative_error
from tokenizers import Tokenizer, models, pre_tokenizers

import tilewright as tw
from tilewright.api import calibration
from tilewright.models.base import Decoder
from tilewright.models.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("error:.*tensors unused")

# Past two segments of attention, so that a window leaves whole pages and segments behind.
TOKENS = np.random.default_rng(0).integers(211, size=600).tolist()
FULL, SLIDING = "full_attention", "sliding_attention"
# A text, a prompt and the tokens to add, by whether the device is the CPU. The interpreter is slow.
WORK = {True: (TOKENS, TOKENS[:506], 12), False: (TOKENS[:40], TOKENS[:3], 2)}


class Row(NamedTuple):
    model_type: str
    settings: dict
    kernels: int | None = None  # in a layer; rows that state it are tested in int8 too


# Two layers of each type come before the last, which drops rows.
DEEP = TINY | {"num_hidden_layers": 5}
GPT2 = {
    "vocab_size": 211,
    "n_embd": 66,
    "n_layer": 5,
    "n_head": 3,
    "n_positions": 700,
    "bos_token_id": 0,
    "eos_token_id": None,
}
GEMMA = DEEP | {
    "head_dim": 20,
    "query_pre_attn_scalar": 11,
    "sliding_window": 37,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 64}
MIXTRAL = DEEP | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 70}
QWEN_MOE = DEEP | {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 42}

ROWS = {
    "gpt2": Row("gpt2", GPT2, kernels=6),
    "gpt2 with its flags turned": Row(
        "gpt2",
        GPT2
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 50}
        | {"activation_function": "relu", "tie_word_embeddings": False, "dtype": torch.float16},
    ),
    "mistral": Row("mistral", DEEP | {"sliding_window": 100}, kernels=6),
    "ministral": Row(
        "ministral",
        DEEP
        | {"head_dim": 10, "sliding_window": 257}
        | {"layer_types": [SLIDING, FULL, SLIDING, FULL, FULL]},
    ),
    "qwen2": Row("qwen2", DEEP | WINDOW | {"max_window_layers": 1}, kernels=6),
    "qwen3": Row("qwen3", DEEP | {"head_dim": 22, "attention_bias": True}, kernels=8),
    "gemma3_text": Row("gemma3_text", GEMMA, kernels=10),
    "gemma3 with a vision tower": Row(
        "gemma3",
        {
            "text_config": GEMMA | {"attention_bias": True},
            "vision_config": VISION | {"num_attention_heads": 1, "patch_size": 4},
            "mm_tokens_per_image": 4,
            "dtype": torch.bfloat16,
        },
    ),
    "mixtral": Row("mixtral", MIXTRAL | {"sliding_window": 3}, kernels=11),
    "qwen3_moe": Row("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}, kernels=13),
    "qwen3_moe with dense layers": Row(
        "qwen3_moe",
        QWEN_MOE
        | WINDOW
        | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}
        | {"dtype": torch.bfloat16, "saving": {"max_shard_size": "40KB"}},
    ),
}
MAIN_ROWS = [name for name, row in ROWS.items() if row.kernels]


def save(folder, name, **settings):
    return save_model(folder, ROWS[name].model_type, **ROWS[name].settings | settings)


def assert_the_same_in_any_company(model):
    logits = model.logits(TOKENS)
    for length in (1, 301):
        np.testing.assert_array_equal(model.logits(TOKENS[:length]), logits[:length])
    prompts = [TOKENS[:length] for length in (1, 70, 255, 300, 5)]
    options = {"max_new_tokens": 10, "temperature": 1.0, "seed": 3}
    together = [result.token_ids for result in model.generate(prompts, **options)]
    assert together == [model.generate(prompt, **options).token_ids for prompt in prompts]


def assert_matches_transformers(model, folder):
    expected, (text, prompt, count) = reference(folder), WORK[model.device == "cpu"]
    assert relative_error(model.logits(text), reference_logits(expected, text)) < 1e-4
    tokens = model.generate(prompt, max_new_tokens=count).token_ids
    assert list(tokens) == reference_greedy(expected, prompt, count)


def test_every_decoder_has_a_row():
    decoders = {name for name, family in FAMILIES.items() if issubclass(family, Decoder)}
    assert decoders == {"llama", *(row.model_type for row in ROWS.values())}


@pytest.mark.parametrize("name", ROWS)
def test_lossless(tmp_path, name):
    model = tw.load(save(tmp_path, name))
    assert_matches_transformers(model, tmp_path)
    assert_the_same_in_any_company(model)
    if ROWS[name].kernels:
        (program,) = model.engine.forward.compile()
        kernels, code = program.plan.kernels, program.code.templates
        _, second, third, fourth, last = (
            index for index, kernel in enumerate(kernels) if kernel.template == "attention"
        )
        assert third - second == ROWS[name].kernels
        assert code[second:third] == code[fourth:last]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROWS)
def test_float32_on_a_gpu(gpu, tmp_path, name):
    settings = ROWS[name].settings
    shallow = {} if {"layer_types", "text_config"} & settings.keys() else {"num_hidden_layers": 2}
    save(tmp_path, name, **shallow | {"dtype": torch.float32})
    assert_matches_transformers(tw.load(tmp_path), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "stored", "precision", "most"),
    [
        ("qwen3", torch.bfloat16, None, 3e-4),
        ("gpt2", torch.float16, None, 1e-5),
        ("gemma3_text", torch.float32, "bfloat16", 3e-4),
        ("mixtral", torch.bfloat16, "float16", 1e-5),
        ("qwen2", torch.float32, "int8", 0.002),
        ("qwen3_moe", torch.float32, "float8", 0.02),
    ],
)
def test_narrow_types_on_a_gpu(gpu, tmp_path, monkeypatch, name, stored, precision, most):
    monkeypatch.setattr(calibration, "LENGTH", 3)
    save(tmp_path, name, num_hidden_layers=1, dtype=stored)
    model, expected = tw.load(tmp_path, precision), reference(tmp_path)
    is_mixture = "num_experts_per_tok" in ROWS[name].settings
    for count in (9, 70):  # few rows decode their weights, and many quantise themselves
        rows = clearly_routed(expected)[:count] if is_mixture else slice(None)
        exact, logits = reference_logits(expected, TOKENS[:count]), model.logits(TOKENS[:count])
        assert 1e-9 < divergence(exact[rows], logits[rows]) < most
    weights = precision or str(stored).removeprefix("torch.")
    assert model.page_bytes == model.engine.forward.cache[0].numel() * 2
    assert weights in str(model.engine.forward.compile()[0].plan.kernels[-1].reads)


def clearly_routed(model):
    """Which tokens have a margin between the experts that they choose and the next."""
    (scores,) = model(torch.tensor([TOKENS]), output_router_logits=True).router_logits
    best = scores.topk(model.config.num_experts_per_tok + 1).values
    return (best[:, -2] - best[:, -1] > 0.1).numpy()


@pytest.mark.parametrize("name", MAIN_ROWS)
def test_int8(tmp_path, name):
    # Rounding can reverse a close choice of experts. In one layer, that touches no other token.
    is_mixture = "num_experts_per_tok" in ROWS[name].settings
    save(tmp_path, name, num_hidden_layers=1 if is_mixture else 2)
    model, expected = tw.load(tmp_path, "int8"), reference(tmp_path)
    rows = clearly_routed(expected) if is_mixture else slice(None)
    assert divergence(reference_logits(expected, TOKENS)[rows], model.logits(TOKENS)[rows]) < 0.002
    assert_the_same_in_any_company(model)


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "gemma3_text", "gemma3 with a vision tower"])
def test_tied_embeddings(tmp_path, name):
    tied = save(tmp_path / "tied", name, tie_word_embeddings=True)
    assert_matches_transformers(tw.load(tied), tied)
    edit_config(tied, tie_word_embeddings=False)
    with pytest.raises(tw.ModelError, match=r"has no tensor lm_head\.weight"):
        tw.load(tied)
    both = save(tmp_path / "both", name, tie_word_embeddings=False)
    edit_config(both, tie_word_embeddings=True)
    assert_matches_transformers(tw.load(both), both)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gemma3 with a vision tower"])
def test_the_layout_that_transformers_5_has_in_memory(tmp_path, name):
    save(tmp_path, name, saving={"save_original_format": False})
    assert_matches_transformers(tw.load(tmp_path), tmp_path)


def test_a_padded_row_of_the_vocabulary_can_win_and_come_back_as_input(tmp_path):
    words = {f"w{number}": number for number in range(211 - 64)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(save(tmp_path, "qwen2") / "tokenizer.json"))
    tensors = load_file(tmp_path / "model.safetensors")
    best = reference_logits(reference(tmp_path), [1, 2])[-1].argmax()
    tensors["lm_head.weight"][200] = 2 * tensors["lm_head.weight"][best]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    model = tw.load(tmp_path)
    result = model.generate("w1 w2", max_new_tokens=8)
    tokens = list(result.token_ids)
    assert tokens[0] == 200
    assert result.text.split() == [f"w{token}" for token in tokens if token < len(words)]
    assert list(model.generate([1, 2, *tokens[:4]], max_new_tokens=4).token_ids) == tokens[4:]


def test_the_family_that_the_docs_add(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    source, registry_line, row = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    names = {"Row": Row, "DEEP": DEEP}
    exec(source, names)
    for table, line in ((FAMILIES, registry_line), (ROWS, row)):
        monkeypatch.setitem(table, *eval(f"{{{line}}}", names).popitem())
    test_lossless(tmp_path, "granite")
