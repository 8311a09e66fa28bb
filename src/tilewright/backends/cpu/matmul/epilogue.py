"""From a strip's sums to the result: scales, alpha and beta, bias, activation and type."""

from typing import NamedTuple

from tilewright.backends.activation import Activation
from tilewright.backends.cpu.activation import activate
from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.matmul.arithmetic import Arithmetic
from tilewright.backends.cpu.matmul.job import Job, View
from tilewright.backends.cpu.microkernel import Rows
from tilewright.backends.cpu.values import Int, Pointer, Value


def fold(
    k: Builder,
    arithmetic: Arithmetic,
    encoded: Rows,
    sums: Rows,
    terms: Pointer,
    totals: Rows,
    count: Value,
    columns: Value,
    accumulate: Value,
) -> None:
    """Store one block's share of the totals, or add it."""
    with k.loop(0, count) as row:
        share, own, out = arithmetic.folder(encoded.at(row)), sums.at(row), totals.at(row)

        def add(at: Int, mask: Int | None) -> None:
            terms_now = (terms + at).load(k.wide, mask) if arithmetic.has_terms else k.value(0)
            total = k.variable(share((own + at).load(k.wide, mask), terms_now))
            with k.when(accumulate > 0):
                total.value += (out + at).load(k.wide, mask)
            (out + at).store(total.value, mask)

        k.sweep(0, columns, k.wide, add)


class Addends(NamedTuple):
    """What joins the product in the result, and the factors."""

    c: View
    bias: View
    has_bias: Value
    alpha: Value
    beta: Value

    @staticmethod
    def of(job: Job, c: View, bias: View, beta: Value) -> Addends:
        factors = (bits.view("float64").astype(bias.start.dtype) for bits in (job.alpha, beta))
        return Addends(c, bias, ~job.bias.address.equals(0), *factors)


def finish(
    k: Builder,
    activation: Activation | None,
    totals: Rows,
    addends: Addends,
    count: Value,
    columns: Value,
) -> None:
    """By BLAS's rules, a term whose factor is zero is left out even if it is NaN."""
    c, bias, has_bias, alpha, beta = addends
    dtype = alpha.dtype
    lanes = 2 * k.lanes_of(dtype)
    with k.loop(0, count) as row:

        def store(at: Int, mask: Int | None) -> None:
            product = totals.at(row, at).load(lanes, mask).astype(dtype) * alpha
            total = k.variable(alpha.equals(0).select(0, product))
            with k.when(~beta.equals(0)):
                total.value += _load(c.moved(row, at), lanes, mask).astype(dtype) * beta
            with k.when(has_bias):
                total.value += _load(bias.moved(row, at), lanes, mask)
            result = activate(activation, total.value) if activation else total.value
            _store(c.moved(row, at), result.astype(c.start.dtype), mask)

        k.sweep(0, columns, lanes, store)


def _load(source: View, lanes: int, mask: Int | None) -> Value:
    k, dtype = source.start.k, source.start.dtype
    slot, result = k.stack(dtype, lanes), k.variable(k.value(0, dtype).splat(lanes))
    with k.either(source.has_dense_rows) as (dense, strided):
        with dense:
            result.value = source.start.load(lanes, mask)
        with strided:
            slot.store(result.value)
            with k.loop(0, lanes if mask is None else mask) as lane:
                slot[lane] = source.at(0, lane).load()
            result.value = slot.load(lanes)
    return result.value


def _store(target: View, value: Value, mask: Int | None) -> None:
    k = value.k
    slot = k.stack(value.dtype, value.lanes)
    with k.either(target.has_dense_rows) as (dense, strided):
        with dense:
            target.start.store(value, mask)
        with strided:
            slot.store(value)
            with k.loop(0, value.lanes if mask is None else mask) as lane:
                target.at(0, lane).store(slot[lane])
