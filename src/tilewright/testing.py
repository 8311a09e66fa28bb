"""Checks a function of the language against its PyTorch original."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.blas import foreign
from tilewright.errors import InputError, require_extra
from tilewright.interop import to_torch
from tilewright.lang import trees

# A few dozen roundings in float32, and two in the 16-bit types, whose sums are in float32.
TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
MASKED = -9e3  # scores below it were hidden by a mask, and would swamp the others' RMS


class Difference(NamedTuple):
    """The worst in one array. It is allowed `tolerance * (abs(expected) + the array's RMS)`."""

    name: str
    place: tuple[int, ...]
    actual: float
    expected: float
    excess: float  # as a multiple of what is allowed

    def __str__(self) -> str:
        return (
            f"{self.name} at {self.place}: {self.actual:.8g}, and {self.expected:.8g} in PyTorch: "
            f"{self.excess:.3g} times the tolerance"
        )


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]  # the worst first

    @property
    def worst(self) -> Difference:
        return self.differences[0]

    def __str__(self) -> str:
        return "\n".join(map(str, self.differences))


def compare_with_pytorch(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    tolerance: float | None = None,
    gradients: bool = True,
) -> Comparison:
    """Raise AssertionError unless the results agree, and the gradients by all inputs of floats.

    Inputs are NumPy's or PyTorch's arrays, trees of them, or settings. They are not changed.
    The tolerance is that of the coarsest type among inputs and results, unless it is given.
    """
    require_extra("torch", "compare_with_pytorch", "torch")
    import torch

    def leaves(tree: Any) -> tuple[Any, list[Any]]:
        found: list[Any] = []
        return trees.flatten(tree, lambda x: isinstance(x, torch.Tensor | np.ndarray), found), found

    def outcome(run: Callable[..., Any]) -> dict[str, Any]:
        skeleton, arrays = leaves(inputs)
        own = [x if torch.is_tensor(x) else foreign.like(x.copy(), torch.empty(0)) for x in arrays]
        own = [x.detach().requires_grad_(gradients and x.is_floating_point()) for x in own]
        shape, results = leaves(run(*trees.unflatten(skeleton, (x.clone() for x in own))))
        named = {
            f"the result {n}".strip(): y for n, y in zip(trees.names(shape), results, strict=True)
        }
        named = dict(sorted(named.items()))
        sources = {n: x for n, x in zip(trees.names(skeleton), own, strict=True) if x.requires_grad}
        # Equal weights would hide much: a softmax's sum has no gradient at all.
        weighed = [y * _weights(y, n) for n, y in enumerate(named.values()) if y.requires_grad]
        if weighed and sources:
            torch.stack([y.float().sum() for y in weighed]).sum().backward(
                inputs=[*sources.values()]
            )
        for name, x in sources.items():
            named[f"the gradient by input {name}"] = (
                torch.zeros_like(x) if x.grad is None else x.grad
            )
        return {name: foreign.to_numpy(name, x.cpu(), True) for name, x in named.items()}

    with torch.inference_mode(False), torch.enable_grad():
        actual, expected = outcome(to_torch(function)), outcome(reference)
    if not any(name.startswith("the result") for name in expected):
        raise InputError("compare_with_pytorch: the reference gave no tensor to compare")
    _check_kinds(actual, expected)
    if tolerance is None:
        dtypes = [x.dtype for x in (*leaves(inputs)[1], *actual.values(), *expected.values())]
        tolerance = max(TOLERANCES.get(str(each).removeprefix("torch."), 0) for each in dtypes)
    found = [_worst(name, actual[name], expected[name], tolerance) for name in expected]
    comparison = Comparison(sorted(found, key=lambda each: -each.excess))
    if comparison.worst.excess > 1:
        raise AssertionError(
            f"differs from PyTorch, at a tolerance of {tolerance:g}:\n{comparison}"
        )
    return comparison


def _weights(result: Any, seed: int) -> Any:
    """Every type holds them exactly, so both sides get the same."""
    values = np.random.default_rng(seed).integers(1, 33, result.shape) / 16
    return result.new_tensor(
        values * np.random.default_rng([seed, 1]).choice([-1, 1], result.shape)
    )


def _check_kinds(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(name for name in names if name.startswith("the result")) or "nothing"

    if list(actual) != list(expected):
        raise AssertionError(f"it gives {listed([*actual])}, and PyTorch {listed([*expected])}")
    for name, theirs in expected.items():
        if (own := actual[name]).shape != theirs.shape:
            raise AssertionError(f"{name} is {own.shape}, and {theirs.shape} in PyTorch")


def _worst(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    if not expected.size:
        return Difference(name, (), 0, 0, 0)
    a, b = actual.astype(float), expected.astype(float)
    with np.errstate(all="ignore"):
        # A sum that cancels keeps the error of its terms, which are about as large as its fellows.
        scale = np.sqrt(np.mean(np.where(np.isfinite(b) & (b > MASKED), b, 0) ** 2))
        allowed = tolerance * (abs(b) + scale) * (expected.dtype.name in TOLERANCES)
        excess = np.nan_to_num(abs(a - b) / allowed, nan=np.inf, posinf=np.inf)
    is_exact = expected.dtype.name not in TOLERANCES
    excess = np.where(
        (actual == expected if is_exact else a == b) | (np.isnan(a) & np.isnan(b)), 0, excess
    )
    index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    return Difference(name, index, float(a[index]), float(b[index]), float(excess[index]))
