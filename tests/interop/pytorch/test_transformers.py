"""Unchanged models from transformers. The benchmarks check the full-size checkpoints."""

import os
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import tilewright as tw

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, **NO_DROPOUT, intermediate_size=48)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**SMALL, intermediate_size=48, num_key_value_heads=2)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], num_labels=4)
    ),
}


def inputs(name):
    if name == "resnet":
        return {"pixel_values": torch.randn(3, 3, 24, 24), "labels": torch.arange(3)}
    ids, lengths = torch.randint(99, (3, 10)), torch.tensor([[10], [7], [2]])
    return {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(10) < lengths).long()}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_with_no_fallback_but_random_draws(name):
    model, given, outcomes = MODELS[name](), inputs(name), []
    model.loss_type = (
        model.loss_type or "ForCausalLM"
    )  # or GPT-2 logs a warning, which ends a graph
    with tw.interop.report() as report:
        for each in torch.compile(model, backend="tilewright", fullgraph=True), model:
            torch.manual_seed(1)
            output = each(**given)
            outcomes.append([output.logits, torch.autograd.grad(output.loss, model.parameters())])
    assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    assert {each.operation for each in report.fallbacks} <= {"aten.bernoulli.p"}


def test_a_growing_cache_compiles_nothing_more(programs):
    model, ids = MODELS["llama"]().eval(), torch.randint(99, (1, 5))
    options = {"do_sample": False, "min_new_tokens": 12}
    expected = model.generate(ids, max_new_tokens=12, **options)
    model.forward = torch.compile(model.forward, backend="tilewright", dynamic=True)
    model.generate(ids, max_new_tokens=3, do_sample=False)
    count = len(programs)
    assert_close(model.generate(ids, max_new_tokens=12, **options), expected)
    assert len(programs) == count


def test_the_name_is_enough_and_no_compiler_is_needed():
    program = """
import torch
layer = torch.compile(torch.nn.Linear(4, 3), backend="tilewright")
layer(torch.ones(2, 4)).sum().backward()
assert layer.bias.grad.tolist() == [2, 2, 2]
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PATH": ""}, check=True)
