"""Real checkpoints, by name, through the public interfaces."""

import argparse
import inspect
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from llamas import SMOL_135M, SMOL_360M, divergence, reference, reference_greedy, reference_logits
from support import relative_error, run_python
from transformers import AutoTokenizer

import tilewright as tw

TEXTS = {
    "prose": " ".join(topics["objects"].split()),
    "code": inspect.getsource(argparse.HelpFormatter),
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def round_in_blocks(x):
    """Q8_0: int8 with a float16 scale for each 32 values."""
    blocks = x.unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return ((blocks / scales).round() * scales.half()).flatten(-2)


def simulate_q8_0(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(round_in_blocks(layer.weight.detach()))
            layer.register_forward_pre_hook(lambda _, inputs: round_in_blocks(*inputs))


@pytest.mark.slow
def test_the_larger_size_matches_transformers():
    """`python -m benchmarks quality` checks its int8, which is slow to calibrate and score."""
    tokens = AutoTokenizer.from_pretrained(SMOL_360M)(TEXTS["prose"]).input_ids[:128]
    model, expected = tw.load(SMOL_360M), reference(SMOL_360M)
    assert relative_error(model.logits(tokens), reference_logits(expected, tokens)) < 1e-4
    result = model.generate(tokens[:9], max_new_tokens=12)
    assert list(result.token_ids) == reference_greedy(expected, tokens[:9], 12)


def test_int16_and_an_int8_cache_stay_close():
    tokens = AutoTokenizer.from_pretrained(SMOL_135M)(TEXTS["prose"]).input_ids[:256]
    exact = tw.load(SMOL_135M).logits(tokens)
    assert divergence(exact, tw.load(SMOL_135M, "int16").logits(tokens)) < 1e-4
    assert 1e-5 < divergence(exact, tw.load(SMOL_135M, kv_precision="int8").logits(tokens)) < 0.002


def test_lossless_matches_transformers_and_int8_beats_blocks_of_32():
    tokenizer, expected = AutoTokenizer.from_pretrained(SMOL_135M), reference(SMOL_135M)
    lossless, int8 = tw.load(SMOL_135M), tw.load(SMOL_135M, "int8")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert list(lossless.chat(QUESTION, max_new_tokens=20).token_ids) == reference_greedy(
        expected, prompt, 20
    )
    story = tokenizer("Once upon a time").input_ids
    assert list(
        lossless.generate("Once upon a time", max_new_tokens=30).token_ids
    ) == reference_greedy(expected, story, 30)
    assert "Paris" in int8.chat(QUESTION, max_new_tokens=20).text

    texts = [tokenizer(text).input_ids[:512] for text in TEXTS.values()]
    exact = [reference_logits(expected, tokens) for tokens in texts]
    simulate_q8_0(expected)
    for tokens, logits in zip(texts, exact, strict=True):
        assert relative_error(lossless.logits(tokens), logits) < 1e-4
        assert divergence(logits, int8.logits(tokens)) < divergence(
            logits, reference_logits(expected, tokens)
        )


@pytest.mark.parametrize("precision", [None, "int8"])
def test_the_same_bits_alone_or_in_a_batch_on_one_thread_or_two(precision):
    script = """
    import hashlib, sys, numpy as np, tilewright as tw
    model = tw.load(sys.argv[1], sys.argv[2] or None)
    runner, seen = model.engine.forward, []
    step = runner.step
    runner.step = lambda *batch: seen.append(step(*batch)) or seen[-1]
    prompts = [list(range(100, 354)), [5, 6], list(range(900, 990))][: int(sys.argv[3])]
    tokens = model.generate(prompts, max_new_tokens=6, ignore_eos=True)[0].token_ids
    stepwise = {row.tobytes() for logits, _ in seen for row in logits}
    whole = model.logits(prompts[0] + list(tokens[:-1]))
    assert all(row.tobytes() in stepwise for row in whole[-6:])
    print(hashlib.sha256(whole).hexdigest())
    """
    runs = [
        run_python(script, SMOL_135M, precision or "", batch, TILEWRIGHT_NUM_THREADS=threads)
        for batch, threads in [(1, 1), (3, 2), (1, 2)]
    ]
    assert len(set(runs)) == 1


def test_a_stream_matches_generate_and_frees_its_pages_when_dropped():
    model = tw.load(SMOL_135M, "int8")
    options = {"max_new_tokens": 20, "temperature": 0.8, "top_p": 0.9, "seed": 1}
    assert "".join(model.stream("Hello", **options)) == model.generate("Hello", **options).text
    stream = model.stream("Count: 1, 2, 3,", ignore_eos=True)
    next(stream)
    assert model.engine.pages_in_use == 1
    del stream
    assert model.engine.pages_in_use == 0
    assert model.logits([1, 2]).dtype == np.float32


@pytest.mark.parametrize(
    ("command", "typed"),
    [
        (["generate", SMOL_135M, QUESTION[0]["content"]], ""),
        (["chat", SMOL_135M], QUESTION[0]["content"]),
    ],
)
def test_commands(command, typed):
    arguments = [sys.executable, "-m", "tilewright", *command, "--precision", "int8"]
    done = subprocess.run(
        arguments, input=typed, capture_output=True, text=True, check=True, timeout=300
    )
    assert "Paris" in done.stdout
    assert re.search(r"\d tokens/s", done.stderr)
