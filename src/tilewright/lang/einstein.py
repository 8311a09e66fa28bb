"""`einsum`, as products of two operands at a time from left to right."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import InputError, ShapeError
from tilewright.ir.types import broadcast, same_size, show
from tilewright.lang import reductions
from tilewright.lang.eager import eager
from tilewright.lang.functions import real, where
from tilewright.lang.products import contract, factor
from tilewright.lang.shapes import along, permute_dims, reshape, squeeze
from tilewright.lang.tensor import Operand, Tensor

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    value: Tensor
    labels: str

    def ordered(self, labels: str) -> Tensor:
        """With an axis of 1 for each label that it lacks."""
        own = permute_dims(self.value, [self.labels.index(c) for c in labels if c in self.labels])
        return own[tuple(slice(None) if c in self.labels else None for c in labels)]

    def only(self, wanted: str) -> _Term:
        """Summed over the other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        labels = "".join(label for label in self.labels if label in wanted)
        return _Term(reductions.sum(self.value, axes), labels)


@eager
def einsum(subscripts: str, *operands: Operand) -> Tensor:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    written = inputs.split(",")
    if len(written) != len(operands) or not all(re.fullmatch(_TERM, t) for t in (*written, output)):
        raise InputError(f"einsum: {subscripts!r} does not describe {len(operands)} operands")
    terms = [_term(text, real(x)) for text, x in zip(written, operands, strict=True)]
    unnamed = "".join(sorted({c for term in terms for c in term.labels if c > "z"}, reverse=True))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output = output.replace("...", unnamed)
    _check(subscripts, terms, output)
    result, *rest = terms
    for number, term in enumerate(rest, 1):
        result = _product(result, term, output + "".join(t.labels for t in rest[number:]))
    return result.only(output).ordered(output)


def _term(text: str, x: Tensor) -> _Term:
    count = x.ndim - len(text.replace("...", ""))
    labels = text.replace("...", "".join(chr(256 + place) for place in reversed(range(count))))
    if len(labels) != x.ndim:
        raise ShapeError(f"einsum: {text!r} does not suit the shape {show(x.node.type.shape)}")
    for axis in reversed(range(x.ndim)):
        if (first := labels.index(labels[axis])) < axis:  # a diagonal
            if not same_size(x.node.type.shape[first], x.node.type.shape[axis]):
                raise ShapeError(f"einsum: {text!r} has no diagonal in {show(x.node.type.shape)}")
            x = reductions.sum(where(along(x, first) == along(x, axis), x, 0), axis)
            labels = labels[:axis] + labels[axis + 1 :]
    return _Term(x, labels)


def _check(subscripts: str, terms: Sequence[_Term], output: str) -> None:
    sizes: dict[str, tuple[int | str, ...]] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.node.type.shape, strict=True):
            sizes[label] = broadcast(f"einsum, in {label}", sizes.get(label, (1,)), (size,))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise InputError(f"einsum: the result of {subscripts!r} repeats a label, or has a new one")


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _without_ones(a, needed), _without_ones(b, needed)
    a, b = a.only(needed + b.labels), b.only(needed + a.labels)
    batch, inner = (
        "".join(c for c in a.labels if c in b.labels and (c in needed) == n) for n in (1, 0)
    )
    rows, columns = ("".join(c for c in x.labels if c not in batch + inner) for x in (a, b))
    labels = batch + rows + columns
    if not (inner and rows and columns):
        return _Term(a.ordered(labels + inner) * b.ordered(labels + inner), labels + inner).only(
            labels
        )
    if len(columns) > len(rows):
        return _product(b, a, needed)
    right = b.ordered(batch + inner + columns)
    sizes, flat = right.shape[-len(columns) :], right.shape[: -len(columns)]
    left = factor(a.ordered(batch + rows + inner))
    right = right if len(columns) == 1 else reshape(right, (*flat, -1))
    result = contract(left, factor(right), len(batch), len(inner))
    return _Term(reshape(result, result.shape[:-1] + sizes), labels)


def _without_ones(term: _Term, needed: str) -> _Term:
    """An axis of 1 broadcasts, which a product's inner axes do not."""
    shape = term.value.node.type.shape
    axes = [i for i, label in enumerate(term.labels) if shape[i] == 1 and label not in needed]
    labels = "".join(label for i, label in enumerate(term.labels) if i not in axes)
    return _Term(squeeze(term.value, axes), labels)
