"""PyTorch's and JAX's arrays as NumPy's, and back, without copies. Neither is ever imported."""

import math
import sys
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.backends.devices import detached, is_instance, is_tensor, refuse_mask
from tilewright.errors import InputError
from tilewright.hardware.memory import aligned_zeros


def unwrapped(where: str, value: Any) -> Any:
    """A tensor's memory, and anything else as it is."""
    return _from_torch(where, value, False) if is_tensor(value) else value


def to_numpy(where: str, value: Any, is_snapshot: bool = False) -> np.ndarray:
    """`where` starts an error's message, as in "matmul: a"."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _from_torch(where, value, is_snapshot)
    refuse_mask(where, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{where} is not an array: {error}") from None


def _from_torch(where: str, tensor: Any, is_snapshot: bool) -> np.ndarray:
    torch = sys.modules["torch"]
    tensor = tensor.detach() if is_snapshot else detached(where, tensor)
    try:
        if tensor.dtype is torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{where} is not a dense tensor in main memory: {error}") from None


def writable(where: str, value: Any) -> np.ndarray:
    """The memory of an array that is about to be overwritten."""
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        kind = type(value).__name__
        raise InputError(f"{where} must be a NumPy array or a PyTorch tensor, not {kind}")
    array = to_numpy(where, value)
    if not array.flags.writeable:
        raise InputError(f"{where} is read-only")
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)  # as its own operations do
    return array


def empty(shape: tuple[int, ...], dtype: str, *operands: Any) -> np.ndarray:
    """Memory for a result that `like` can hand over as it is."""
    if not any(is_instance(operand, "jax", "Array") for operand in operands):
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return aligned_zeros(size).view(dtype).reshape(shape)  # JAX copies what is not aligned


def like(result: np.ndarray, *operands: Any) -> Any:
    """A result as the kind of array that the operands are."""
    for operand in operands:
        if is_tensor(operand):
            torch = sys.modules["torch"]
            if result.dtype == ml_dtypes.bfloat16:
                return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
            return torch.from_numpy(result)
        if is_instance(operand, "jax", "Array"):
            return sys.modules["jax"].device_put(result, may_alias=True)
    return result if result.ndim else result[()]
