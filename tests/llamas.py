"""Small random Llamas and other decoders saved by transformers, which is also their reference."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
TINY = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 172,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "eos_token_id": None,
}


def save_model(folder, model_type, dtype=torch.float32, saving=None, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            # Large enough that attention is far from uniform, and that biases and norms matter.
            if weight.ndim == 1:
                weight.normal_(float(weight[0]), 0.2)
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder, **saving or {})
    return folder


def save_llama(folder, dtype=torch.float32, shard_size="1GB", **settings):
    return save_model(folder, "llama", dtype, {"max_shard_size": shard_size}, **TINY | settings)


def edit_config(folder, **settings):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | settings
    path.write_text(
        json.dumps({name: value for name, value in values.items() if value is not None})
    )


def reference(name):
    # PyTorch's grouped product refuses awkward widths.
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, experts_implementation="eager"
    )


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def reference_greedy(model, tokens, count):
    ids = torch.tensor([list(tokens)])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(tokens) :].tolist()


def divergence(expected, actual):
    """The mean KL divergence between two arrays of logits."""
    assert expected.shape == actual.shape
    total = 0.0
    for start in range(0, len(expected), 8):  # a real vocabulary's rows then stay in the cache
        rows = (torch.tensor(logits[start : start + 8]) for logits in (expected, actual))
        p, q = (each.double().log_softmax(-1) for each in rows)
        total += float((p.exp() * (p - q)).sum())
    return total / len(expected)
