"""Small random Llamas saved by transformers, which is also their reference."""

import json

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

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


def save_llama(folder, dtype=torch.float32, shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY | settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Large enough that attention is far from uniform, and that biases and norms matter.
            weight.normal_(
                float("norm" in name), weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.2
            )
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_config(folder, **settings):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | settings
    path.write_text(
        json.dumps({name: value for name, value in values.items() if value is not None})
    )


def reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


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
    p, q = (torch.tensor(logits).double().log_softmax(-1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())
