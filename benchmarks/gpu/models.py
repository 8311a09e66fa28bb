"""Whole models, with random weights that transformers draws on the device and then saves."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tilewright as tw

from ..random_models import Config
from . import four_bits
from .cases import BFLOAT16, COMPILED, EAGER, FLOAT8, INT4
from .timing import (
    DEVICE,
    ON_GPU,
    WARM_UPS,
    Entrant,
    Field,
    check,
    host_seconds,
    require,
    synchronize,
)

Generate = Callable[[], tuple[list[int], float]]
"""Gives the new tokens, and the seconds for each after the first."""

# See `shortfall`. Deep random networks amplify rounding, so these catch only wrong computations.
SHORTFALLS = {BFLOAT16: 0.1, COMPILED: 0.1, INT4: 0.1, FLOAT8: 0.5}
HIDDEN_ERROR = 0.01  # of float16 hidden states, as a relative norm


def random_model(kind: Any, config: Config, folder: Path, **options: Any) -> Any:
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device(DEVICE):
        model = kind.from_config(settings, dtype=getattr(torch, config["dtype"]), **options)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # which start as zeros
            parameter.normal_(0, 0.02)
    model.save_pretrained(folder, max_shard_size="2GB")
    return model.eval()


def in_float32(model: nn.Module) -> nn.Module:
    """A copy that widens one matrix at a time, so that it fits beside the contenders."""
    dtype, model = model.dtype, copy.deepcopy(model)

    def convert(dtype: torch.dtype, module: nn.Module, *_: object) -> None:
        module.to(dtype)

    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(partial(convert, torch.float32))
            module.register_forward_hook(partial(convert, dtype))
    return model


def shortfall(reference: nn.Module, prompt: list[int], tokens: list[int]) -> float:
    """How far the tokens are below the reference's best: 0 for the best, about 1 for random ones.

    Random weights leave near ties, so equal tokens would be too much to ask.
    """
    ids = torch.tensor([prompt + tokens], device=DEVICE)
    logits = reference(ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    best, chosen = logits.amax(1), logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return ((best - chosen) / (best - logits.mean(1))).mean().item()


def our_generator(folder: Path, precision: str | None, prompt: list[int], new: int) -> Generate:
    model = tw.load(
        folder,
        precision,
        "cuda",
        max_context=len(prompt) + new,
        kv_memory="256MiB",
        prefix_memory=0,
    )

    def generate() -> tuple[list[int], float]:
        result = model.generate(prompt, max_new_tokens=new, ignore_eos=True, temperature=0)
        return list(result.token_ids), 1 / result.tokens_per_second

    return generate


def compiled_generator(model: Any, prompt: list[int], new: int) -> Generate:
    """On a GPU, `generate` compiles its decode step into CUDA graphs when the cache is static."""
    ids = torch.tensor([prompt], device=DEVICE)
    model.generation_config.eos_token_id = None
    # One cache throughout: a new one has new addresses, and the graphs would be recorded again.
    cache = transformers.StaticCache(config=model.config, max_cache_len=len(prompt) + new)
    # Later versions of transformers call it `cache`, but know this name too.
    options = {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
    torch.compiler.reset()  # or a second model would be compiled for dynamic shapes
    counters = torch._dynamo.utils.counters
    counters.clear()

    def generate() -> tuple[list[int], float]:
        first: list[float] = []

        def stamp(ids: Tensor, scores: Tensor) -> Tensor:
            if not first:
                synchronize()
                first.append(perf_counter())
            return scores

        output = model.generate(
            ids, max_new_tokens=new, do_sample=False, logits_processor=[stamp], **options
        )
        tokens = output[0, len(prompt) :].tolist()
        seconds = perf_counter() - first[0]
        cache.reset()
        if ON_GPU and not counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers did not compile, and would be too easy a rival")
        return tokens, seconds / (new - 1)

    return generate


def decode(folder: Path, config: Config, prompt: int, steps: int) -> Field:
    model = random_model(transformers.AutoModelForCausalLM, config, folder)
    reference, ids = in_float32(model), torch.randint(config["vocab_size"], (prompt,)).tolist()

    def enter(name: str) -> Entrant:
        own = reference
        if name == INT4:
            own = in_float32(four_bits.write(model, folder, folder / name))
            generate = our_generator(folder / name, name, ids, 1 + steps)
        elif name == COMPILED:
            generate = compiled_generator(model, ids, 1 + steps)
        else:  # bfloat16 is the checkpoint's own type, and so the default
            generate = our_generator(folder, None if name == BFLOAT16 else name, ids, 1 + steps)
        for _ in range(WARM_UPS):
            generate()
        tokens, _ = generate()
        if len(tokens) != 1 + steps:
            raise RuntimeError(f"asked for {1 + steps} tokens, got {len(tokens)}")
        require("the tokens' shortfall", shortfall(own, ids, tokens), SHORTFALLS[name])
        return Entrant(lambda: generate()[1])

    # A step reads every matrix, and the keys and values so far, but one row of the embedding.
    matrices = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear))
    per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return Field(enter, bytes=model.dtype.itemsize * (matrices + per_token * (prompt + steps / 2)))


def padded(model: nn.Module, texts: list[list[int]]) -> Tensor:
    """As Tilewright's encoder: from lists of ids to every token's state, in float32 on the host."""
    longest = max(map(len, texts))
    ids = torch.tensor([text + [0] * (longest - len(text)) for text in texts]).to(DEVICE)
    mask = ids != 0
    return model(input_ids=ids, attention_mask=mask).last_hidden_state[mask].float().cpu()


def encode(folder: Path, config: Config, texts: int, longest: int, batches: int) -> Field:
    model = random_model(transformers.AutoModel, config, folder, add_pooling_layer=False)
    inputs = [
        [torch.randint(1, model.config.vocab_size, (length,)).tolist() for length in lengths]
        for lengths in torch.randint(longest // 8, longest + 1, (batches, texts)).tolist()
    ]
    reference = in_float32(model)
    expected = torch.cat([padded(reference, batch) for batch in inputs])

    def enter(name: str) -> Entrant:
        call = partial(padded, model) if name == EAGER else tw.load(folder, name, "cuda").encoder

        def run() -> list[Any]:
            return [call(batch) for batch in inputs]

        for _ in range(WARM_UPS):
            run()
        check(torch.cat([torch.as_tensor(states) for states in run()]), expected, HIDDEN_ERROR)
        return Entrant(lambda: host_seconds(run) / batches)

    return Field(enter)
