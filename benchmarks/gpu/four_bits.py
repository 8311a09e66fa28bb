"""An int4 folder, as docs/precision.md specifies it, rounded to nearest on the device.

Calibrating billions of random weights would take hours, and would not change the time of a step.
"""

import copy
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from tilewright.api.int4 import INT8_SHARE
from tilewright.formats.int4 import GROUP, MAX_MULTIPLIER, ZERO


def _rotated(x: Tensor) -> Tensor:
    """Its own inverse."""
    matrix, step = x.new_ones(1, 1), x.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < GROUP:
        matrix = torch.kron(step, matrix)
    return (x.unflatten(1, (-1, GROUP)) @ matrix / GROUP**0.5).flatten(1)


def _in_int8(w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    scales = torch.maximum(
        w.abs().amax(1) / 127, w.unflatten(1, (16, -1)).norm(dim=1).amax(1) / 206
    )
    values = (w / scales[:, None]).round()
    return {"values": values.to(torch.int8), "scales": scales}, values


def _in_int4(w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    groups = w.unflatten(1, (-1, GROUP))
    steps = groups.abs().amax(2, keepdim=True) / (ZERO - 1)
    scales = steps.amax(1, keepdim=True) / MAX_MULTIPLIER
    multipliers = (steps / scales).ceil().clamp(1, MAX_MULTIPLIER)
    codes = (groups / (multipliers * scales)).round()
    low, high = (codes + ZERO).to(torch.uint8).view(len(w), -1, 2, 4).unbind(2)
    stored = {"codes": low | high << 4, "multipliers": multipliers.to(torch.uint8)}
    stored = {kind: each.flatten(1).view(torch.int8) for kind, each in stored.items()}
    return stored | {"scales": scales.flatten()}, (codes * multipliers).flatten(1)


def write(model: nn.Module, source: Path, folder: Path) -> nn.Module:
    """Returns a copy of the model, with the rounded weights.

    The output layer and the usual share of the others stay in int8, the most that `int4` keeps.
    """
    model, tensors = copy.deepcopy(model), {}
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "embed" in name:
            tensors[name] = weight.cpu()
            continue
        layer = re.search(r"\d+", name)
        is_kept = not layer or int(layer[0]) < round(INT8_SHARE * model.config.num_hidden_layers)
        stored, values = (_in_int8 if is_kept else _in_int4)(_rotated(weight.float()))
        weight.copy_(_rotated(values * stored["scales"][:, None]))
        stored["channel_scales"] = torch.ones(weight.shape[1])
        tensors |= {f"{name}.{kind}": each.cpu() for kind, each in stored.items()}
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    metadata = {"tilewright_format": "1", "precision": "int4"}
    save_file(tensors, folder / "tilewright.safetensors", metadata)
    return model
