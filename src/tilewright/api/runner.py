"""A family's functions, compiled with its weights, and for generators joined to a KV cache."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from tilewright.api.devices import CPU, Device
from tilewright.compiler.plan import Plan
from tilewright.engine.engine import Engine
from tilewright.ir.paged import PAGE, cache_shape
from tilewright.models.base import Decoder, Encoder, EncoderDecoder, Generator
from tilewright.models.batch import Batch, Cross, Texts

Ids = Sequence[Sequence[int]]
Compiler = Callable[..., Any]
"""`Device.compile`, or calibration's stand-in for it."""

_ROWS = ["rows"]
_BATCH = Batch[list[str]](_ROWS, _ROWS, _ROWS, ["sequences", "pages"], ["outputs"])
_CROSS = Cross(_ROWS, _ROWS, ["sources", "source_pages"])
_TEXTS = dict(zip(Texts._fields, [_ROWS, _ROWS, _ROWS, ["texts"], ["outputs"]], strict=False))


class _Program:
    """A function of index arrays and perhaps a cache. One compilation serves every size."""

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: dict[str, list[Any]],
        cache: Any,
        compiler: Compiler,
    ) -> None:
        self._shapes, self._cache = shapes, () if cache is None else (cache,)
        patterns = shapes if cache is None else shapes | {"cache": ["capacity", ...]}
        # `jit` matches shapes to parameters by name, and is quickest on a flat list of arrays.
        parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in patterns]
        function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.compiled = compiler(function, donate=["cache"] * len(self._cache), shapes=patterns)

    def compile(self) -> Any:
        return self.compiled.executable(*self._examples(), *self._cache)

    def plan(self) -> Plan:
        plan: Plan = self.compiled.plan(*self._examples(), *self._cache)
        return plan

    def _examples(self) -> list[np.ndarray]:
        return [np.zeros([1] * len(shape), np.int32) for shape in self._shapes.values()]

    def __call__(self, *arrays: np.ndarray) -> Any:
        return self.compiled(*arrays, *self._cache)


def page_bytes(family: Generator, cache_type: str) -> int:
    shape = cache_shape(1, family.layers, family.kv_heads, family.head_size, cache_type)
    return math.prod(shape) * np.dtype(cache_type).itemsize


class Runner:
    """What the engine calls. One program serves prompts and decoding; source texts have another."""

    def __init__(
        self,
        family: Generator,
        w: Any,
        cache_type: str,
        page_count: int,
        device: Device = CPU,
        observer: Compiler | None = None,
    ) -> None:
        self.family, self.device, self._is_observed = family, device, observer is not None
        shape = cache_shape(
            page_count, family.layers, family.kv_heads, family.head_size, cache_type
        )
        self.cache = device.cache(shape, cache_type)

        program = partial(_Program, cache=self.cache, compiler=observer or device.compile)
        batch, split = _BATCH._asdict(), len(_BATCH)
        if isinstance(family, EncoderDecoder):
            cross = {f"cross_{name}": shape for name, shape in _CROSS._asdict().items()}
            self.step = program(
                lambda *x: family.forward(w, Batch(*x[:split]), Cross(*x[split:-1]), x[-1]),
                batch | cross,
            )
            self._encode = program(
                lambda *x: family.encode(w, Batch(*x[:split]), *x[split:]),
                batch | {"starts": ["texts"]},
            )
            self._programs = [self.step, self._encode]
        else:
            assert isinstance(family, Decoder)
            self.step = program(lambda *x: family.forward(w, Batch(*x[:-1]), x[-1]), batch)
            self._programs = [self.step]

    def compile(self) -> list[Any]:
        """The step's program, and for an encoder-decoder also the encoder's."""
        return [program.compile() for program in self._programs]

    def plans(self) -> list[Plan]:
        """The same, with no code."""
        return [program.plan() for program in self._programs]

    def __call__(self, batch: Batch[np.ndarray], cross: Cross[np.ndarray] | None = None) -> Any:
        return self.step(*batch, *cross or ())[0]

    def encode(self, batch: Batch[np.ndarray]) -> None:
        """Fill the pages of whole source texts."""
        self._encode(*batch, np.flatnonzero(batch.positions == 0).astype(np.int32))

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Copy some of one page's tokens to the same places in another."""
        self.device.copy_slots(self.cache, source, target, self.family.head_size, start, stop)

    def engine(self, max_context: int, prefix_pages: int = 0) -> Engine:
        family, pages = self.family, min(len(self.cache), -(-max_context // PAGE))
        chooser = None if self._is_observed else self.device.chooser
        return Engine(
            self,
            vocabulary=family.vocabulary,
            page_count=len(self.cache),
            page_size=PAGE,
            max_context=max_context,
            max_step_tokens=self.device.step_tokens,
            choose=chooser and chooser(self.step.compiled, family.vocabulary, pages),
            start_token=family.start_token if isinstance(family, EncoderDecoder) else None,
            prefix_pages=prefix_pages,
            depth=self.device.depth,
        )


class EncoderRunner:
    def __init__(
        self, family: Encoder, w: Any, device: Device = CPU, observer: Compiler | None = None
    ) -> None:
        self.family, self.device, compiler = family, device, observer or device.compile
        self._program = _Program(lambda *x: family.forward(w, Texts(*x)), _TEXTS, None, compiler)

    def compile(self) -> list[Any]:
        return [self._program.compile()]

    def plans(self) -> list[Plan]:
        return [self._program.plan()]

    def __call__(self, ids: Ids, types: Ids | None = None, first_only: bool = False) -> np.ndarray:
        """One step over whole texts: a result for every token, or for each text's first."""
        if (depth := self.device.depth) == 1 or len(ids) < 2:
            return np.asarray(self._program(*self._packed(ids, types, first_only)))
        size = -(-len(ids) // (2 * depth))  # a pipeline takes it in several
        parts = [slice(start, start + size) for start in range(0, len(ids), size)]
        steps = [self._packed(ids[part], types and types[part], first_only) for part in parts]
        return np.concat([wait() for wait in list(map(self._program.compiled.start, steps))])

    def _packed(self, ids: Ids, types: Ids | None, first_only: bool) -> tuple[np.ndarray, ...]:
        lengths = list(map(len, ids))
        *firsts, count = itertools.accumulate(lengths, initial=0)
        tokens = np.fromiter(itertools.chain.from_iterable(ids), np.int32, count)
        starts, rows = np.array(firsts, np.int32), np.arange(count, dtype=np.int32)
        positions = self.family.position_rows(tokens, rows - starts.repeat(lengths))
        kinds = (
            np.zeros(count, np.int32)
            if types is None
            else np.fromiter(itertools.chain.from_iterable(types), np.int32, count)
        )
        return tokens, positions, kinds, starts, starts if first_only else rows


class FinerWhenShort(EncoderRunner):
    """Runs the shortest texts on finer weights, which stay on disk until then.

    An embedding averages the rounding errors of its tokens. With only a few, or a few that
    repeat, int8 can leave a cosine of 0.998 to the true embedding.
    """

    FEWEST_TOKENS = 10

    def __init__(self, family: Encoder, w: Any, finer: Any, device: Device) -> None:
        super().__init__(family, w, device)
        self._finer = EncoderRunner(family, finer, device)

    def compile(self) -> list[Any]:
        self._finer.compile()
        return super().compile()

    def __call__(self, ids: Ids, types: Ids | None = None, first_only: bool = False) -> np.ndarray:
        shorts = [len(set(text)) < self.FEWEST_TOKENS for text in ids]
        if not any(shorts):
            return super().__call__(ids, types, first_only)
        is_short, counts = np.array(shorts), 1 if first_only else list(map(len, ids))
        result = np.empty((len(is_short.repeat(counts)), self.family.width), np.float32)
        for run, chosen in ((self._finer, is_short), (super().__call__, ~is_short)):
            if chosen.any():
                own_types = types and list(itertools.compress(types, chosen))
                own_ids = list(itertools.compress(ids, chosen))
                result[chosen.repeat(counts)] = run(own_ids, own_types, first_only)
        return result
