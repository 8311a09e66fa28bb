"""Chooses each row's next token on the device. `engine/sampling.py` defines the result."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from tilewright.backends.draws import MOST_CHANGES, Draw
from tilewright.backends.gpu import numbers
from tilewright.backends.gpu.device import Device
from tilewright.backends.gpu.frame import carve
from tilewright.backends.gpu.launch import Launch, power_of_two, warps_for

MOST_ROWS, MOST_EDITS = 64, 1 << 18
NO_TOKEN = -1
_SETTINGS = 5  # the numbers of a Draw
_EDIT = np.dtype([("token", "i4"), ("offset", "f4"), ("penalty", "f4")])
_WIDTH, _BOUNDS, _NO_TOKEN = map(tl.constexpr, (_SETTINGS, MOST_CHANGES + 1, NO_TOKEN))
_LOWEST_KEY = tl.constexpr(-0x7FFFFFFF)


@triton.jit
def _edit(logits, bounds, edits, CHUNK: tl.constexpr):
    for change in range(_BOUNDS - 1):
        stop = tl.load(bounds + change + 1)
        for start in range(tl.load(bounds + change), stop, CHUNK):
            at = start + tl.arange(0, CHUNK)
            token = tl.load(edits + 3 * at, at < stop, 0)
            offset = tl.load(edits + 3 * at + 1, at < stop, 0).to(tl.float32, bitcast=True)
            penalty = tl.load(edits + 3 * at + 2, at < stop, 0).to(tl.float32, bitcast=True)
            score = tl.load(logits + token, at < stop, 0)
            tl.debug_barrier()  # a compiler may give one element to several threads
            score = tl.where(score < 0, score * penalty, score / penalty)
            score = tl.where(offset == float("-inf"), offset, score + offset)
            tl.store(logits + token, score, at < stop)
            tl.debug_barrier()


@triton.jit
def _weight(key, top, temperature):
    return tl.where(key == _LOWEST_KEY, 0, tl.exp((numbers.from_key(key) - top) / temperature))


@triton.jit
def _mass(keys, count, least, top, temperature, CHUNK: tl.constexpr):
    """Of the keys from `least` up: their weight, or with no temperature their number."""
    total = tl.zeros((), tl.float64)
    for start in range(0, count, CHUNK):
        at = start + tl.arange(0, CHUNK)
        key = tl.load(keys + at, at < count, _LOWEST_KEY)
        each = 1.0 if temperature is None else _weight(key, top, temperature)
        total += tl.sum(tl.where((at < count) & (key >= least), each, 0.0)).to(tl.float64)
    return total


@triton.jit
def _threshold(keys, count, needed, top, temperature, CHUNK: tl.constexpr):
    """The highest key from which the `_mass` is as much as `needed`, a bit at a time."""
    found, bit = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        mass = _mass(keys, count, (found + bit).to(tl.int32), top, temperature, CHUNK)
        found, bit = tl.where(mass >= needed, found + bit, found), bit >> 1
    return found.to(tl.int32)


@triton.jit
def _find(keys, tokens, count, low, high, target, top, temperature, CHUNK: tl.constexpr):
    """Among keys from `low` to `high`, the token at which their weights first pass `target`."""
    total, place = tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    for start in range(0, count, CHUNK):
        at = start + tl.arange(0, CHUNK)
        key = tl.load(keys + at, at < count, _LOWEST_KEY)
        weight = tl.where((key >= low) & (key <= high), _weight(key, top, temperature), 0)
        before = total + (tl.cumsum(weight) - weight).to(tl.float64)
        place = tl.maximum(place, tl.max(tl.where((weight > 0) & (before <= target), at, 0)))
        total += tl.sum(weight).to(tl.float64)
    return tl.load(tokens + place)


@triton.jit
def _draw(
    logits, settings, keys, tokens, peaks, top, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
):
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1)
    top_p, min_p, uniform = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    lane, has_top_k = tl.arange(0, CHUNK), (top_k > 0) & (top_k < VOCABULARY)

    # Bisection reads its keys 32 times, so first drop those that cannot be kept.
    least, lightest = tl.full((), _LOWEST_KEY, tl.int32), tl.zeros((), tl.float32)
    total = tl.zeros((), tl.float64)
    if has_top_k:
        tl.store(keys + lane, numbers.to_key(peaks))
        tl.debug_barrier()
        least = _threshold(keys, CHUNK, top_k, top, None, CHUNK)
        tl.debug_barrier()
    elif top_p < 1:
        for start in range(0, VOCABULARY, CHUNK):
            score = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
            total += tl.sum(tl.exp((score - top) / temperature)).to(tl.float64)
        lightest = ((1 - top_p) * total / (2 * VOCABULARY)).to(tl.float32)
    count = tl.zeros((), tl.int32)
    for start in range(0, VOCABULARY, CHUNK):
        score = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
        key, weight = numbers.to_key(score), tl.exp((score - top) / temperature)
        is_kept = (key >= least) & (weight > lightest)
        places = count + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.store(keys + places, key, is_kept)
        tl.store(tokens + places, start + lane, is_kept)
        count += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()

    if has_top_k:
        least = _threshold(keys, count, top_k, top, None, CHUNK)
        total = _mass(keys, count, least, top, temperature, CHUNK)
    # Of the tokens that tie at top-p's edge, only as many as it needs are kept, and they come last.
    edge, tied = least, tl.zeros((), tl.float64)
    if top_p < 1:
        edge = tl.maximum(_threshold(keys, count, top_p * total, top, temperature, CHUNK), least)
        least, each = edge + 1, _weight(edge, top, temperature).to(tl.float64)
        missing = top_p * total - _mass(keys, count, least, top, temperature, CHUNK)
        tied = tl.where(
            (each >= min_p) & (each > 0), tl.maximum(tl.ceil(missing / each), 1) * each, 0
        )
    if min_p > 0:
        least = tl.maximum(least, numbers.to_key(top + temperature * tl.log(min_p.to(tl.float32))))
    above = _mass(keys, count, least, top, temperature, CHUNK)
    target = uniform * (above + tied)
    is_tie = (target >= above) & (tied > 0)
    low, high = tl.where(is_tie, edge, least), tl.where(is_tie, edge, 0x7FFFFFFF)
    target = tl.where(is_tie, target - above, target)
    return _find(keys, tokens, count, low, high, target, top, temperature, CHUNK)


@triton.jit
def choose(
    logits, settings, bounds, edits, scratch, picks,
    VOCABULARY: tl.constexpr, ROOM: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, CHUNK)
    logits, settings = logits + row * VOCABULARY, settings + row * _WIDTH
    token = tl.full((), _NO_TOKEN, tl.int32)
    if tl.load(settings) >= 0:
        _edit(logits, bounds + row * _BOUNDS, edits, CHUNK)
        peaks, where = tl.full((CHUNK,), float("-inf"), tl.float32), lane
        for start in range(0, VOCABULARY, CHUNK):
            score = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
            where = tl.where(score > peaks, start + lane, where)
            peaks = tl.maximum(peaks, tl.where(score == score, score, float("inf")))
        top = tl.max(peaks)
        if tl.abs(top) < float("inf"):  # or else the host finds out why not
            token = tl.min(tl.where(peaks == top, where, VOCABULARY))
            if tl.load(settings) > 0:
                keys = scratch + row * 2 * ROOM
                token = _draw(logits, settings, keys, keys + ROOM, peaks, top, VOCABULARY, CHUNK)
    tl.store(picks + row, token)


class Sampler:
    """Its buffers never move, so its launch can be part of a graph."""

    def __init__(self, device: Device, vocabulary: int) -> None:
        self._vocabulary, self._chunk = vocabulary, min(power_of_two(vocabulary), 4096)
        self._warps = warps_for(self._chunk, device.target, each=8)
        self._room = max(vocabulary, self._chunk)
        self._scratch = device.empty((MOST_ROWS, 2 * self._room), "int32")
        parts = np.dtype(
            [
                ("settings", "f8", (MOST_ROWS, _SETTINGS)),
                ("bounds", "i4", (MOST_ROWS, MOST_CHANGES + 1)),
                ("edits", _EDIT, (MOST_EDITS,)),
            ]
        )
        self._staging = device.staging(parts.itemsize)
        self._host = self._staging.numpy().view(parts)[0]
        self._memory = device.empty((parts.itemsize,), "uint8")
        self._edits_at = parts.itemsize - MOST_EDITS * _EDIT.itemsize
        self._arguments = (
            carve(self._memory, 0, "float64", MOST_ROWS * _SETTINGS),
            self._memory[self._host["settings"].nbytes :].view(torch.int32),
            self._memory[self._edits_at :].view(torch.int32),
        )

    def load(self, draws: Sequence[Draw | None]) -> None:
        """For the next launch. A row without a draw, or past the limits, gets NO_TOKEN."""
        settings, bounds, edits = (self._host[name] for name in ("settings", "bounds", "edits"))
        settings[:, 0], used = -1, 0
        for row, draw in enumerate(draws[:MOST_ROWS]):
            if draw is None or used + sum(len(each.tokens) for each in draw.changes) > MOST_EDITS:
                continue
            settings[row], bounds[row] = draw[:_SETTINGS], used
            for number, (tokens, offsets, penalty) in enumerate(draw.changes, 1):
                own = edits[used : used + len(tokens)]
                with np.errstate(over="ignore"):
                    own["token"], own["offset"], own["penalty"] = tokens, offsets, penalty
                bounds[row, number:] = used = used + len(tokens)
        end = self._edits_at + used * _EDIT.itemsize
        self._memory[:end].copy_(self._staging[:end], non_blocking=True)

    def launch(self, logits: torch.Tensor, picks: torch.Tensor) -> Launch:
        """The rules are applied to the logits in place."""
        rows = min(logits.numel() // self._vocabulary, MOST_ROWS)
        return Launch(
            choose, (rows,), logits, *self._arguments, self._scratch, picks,
            VOCABULARY=self._vocabulary, ROOM=self._room, CHUNK=self._chunk, num_warps=self._warps,
        )  # fmt: skip
