"""Checks a product's operands, and brings them to the GPU."""

from typing import Any

import torch

from tilewright.backends.devices import detached, is_tensor
from tilewright.backends.gpu.device import Device, type_name
from tilewright.blas import foreign, rules
from tilewright.blas.sparse import is_sparse
from tilewright.errors import InputError

PRECISIONS = ("tf32", "bfloat16", "float16", "float8", "int8")


def check_precision(name: str, precision: object) -> None:
    rules.check_precision(f"{name}, on a GPU", precision, PRECISIONS)


def is_resident(gpu: Device, value: Any) -> bool:
    return is_tensor(value) and value.device == gpu.place


def moved(gpu: Device, where: str, value: Any) -> torch.Tensor:
    if is_sparse(value) or (is_tensor(value) and value.layout != torch.strided):
        raise InputError(f"{where} is sparse: a GPU takes 2:4 sparse weights, through pack")
    if is_resident(gpu, value):
        tensor: torch.Tensor = detached(where, value).resolve_neg()
        return tensor
    array = foreign.to_numpy(where, value)
    if not hasattr(torch, array.dtype.name) or array.dtype.kind in "OSU":
        raise InputError(f"{where} has the type {array.dtype}, which is not a number")
    return gpu.upload(array)


def operand(gpu: Device, where: str, value: Any) -> torch.Tensor:
    tensor = moved(gpu, where, value)
    rules.check_type(where, type_name(tensor))
    return tensor
