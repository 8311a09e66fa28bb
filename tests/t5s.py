"""Small random T5s, saved by transformers."""

import torch
from transformers import T5Config, T5ForConditionalGeneration

TINY = {"vocab_size": 211, "d_model": 72, "d_ff": 100, "d_kv": 14, "num_heads": 3, "num_layers": 2}


def save_t5(folder, mlp_gain=1.0, **settings):
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(**TINY | settings, decoder_start_token_id=0))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.2
            gain = mlp_gain if ".wo." in name else 0.5 if ".q." in name else 1
            weight.normal_(float("norm" in name), spread * gain)
    model.save_pretrained(folder)
    return folder
