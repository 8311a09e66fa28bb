"""`tw.tune`."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilewright.api.limits import executables_of, plans_of
from tilewright.api.load import load
from tilewright.backends.cpu.gemm import weights_name
from tilewright.backends.cpu.matmul.recipe import BYTES
from tilewright.backends.devices import open_gpu
from tilewright.blas import rules
from tilewright.blas.tuned import Shape
from tilewright.errors import InputError
from tilewright.hardware.resources import available_memory
from tilewright.progress import Progress, ProgressDisplay
from tilewright.sizes import format_size
from tilewright.tuning import session
from tilewright.tuning.fused import FusedProblem, Weights, weights_of
from tilewright.tuning.library import LibraryProblem
from tilewright.tuning.problem import Machine, this_processor
from tilewright.tuning.results import Tuning
from tilewright.tuning.sampler import require_optuna

if TYPE_CHECKING:
    from tilewright.backends.gpu.device import Device

SECONDS_EACH = 15
Target = str | os.PathLike[str] | Sequence[int]


def tune(
    *targets: Target,
    dtype: Any = None,
    precision: str | None = None,
    packed: bool = False,
    seconds: float | None = None,
    predict: bool = False,
    progress: Progress | None = None,
    device: str = "cpu",
) -> Tuning:
    """Search for faster settings, and record them for all later products on this device.

    The targets are shapes for `matmul`, as (m, n, k), "MxNxK" or "MxNxK:NT", or else one model's
    name or folder. `dtype` is that of both operands, or a pair, and float32 by default. `seconds`
    is for all shapes together, and by default 15 for each. With `predict`, nothing is timed:
    the results come from the records of other shapes. `progress` takes the place of the bar.
    """
    if not targets:
        raise InputError("tune: name some shapes, such as 128x3072x768, or a model")
    if seconds is not None and not (isinstance(seconds, Real) and 0 < seconds < math.inf):
        raise InputError(f"tune: seconds must be a positive number, not {seconds!r}")
    if not predict:
        require_optuna()

    with closing(ProgressDisplay()) as display:
        progress, model = progress or display, _model(targets)
        if model is not None and (dtype is not None or packed):
            raise InputError("tune: dtype and packed are for shapes; a model has its own")
        if gpu := open_gpu(device):
            problems, machine = _gpu_problems(
                gpu, targets, model, dtype, precision, packed, progress
            )
        elif model is None:
            problems, machine = _shape_problems(targets, dtype, precision, packed), this_processor()
        else:
            problems, machine = _model_problems(model, precision, progress), this_processor()
        if predict:
            return session.predict(problems, machine)
        tuning = session.tune(problems, seconds or SECONDS_EACH * len(problems), progress, machine)
        if model and not gpu:  # compile now, so that the next start finds its code in the cache
            load(model, precision, progress=progress)
        return tuning


def _model(targets: Sequence[Target]) -> str | None:
    for target in targets:
        if isinstance(target, os.PathLike) or (
            isinstance(target, str) and not re.fullmatch(r"[\dxX]*(:\w*)?", target)
        ):
            if len(targets) > 1:
                raise InputError(f"tune: {str(target)!r} is not MxNxK, and a model is tuned alone")
            return os.fspath(target)
    return None


def _model_problems(name: str, precision: str | None, progress: Progress) -> session.Problems:
    found: dict[str, Weights] = {}
    for plan in plans_of(load(name, precision, progress=progress)):
        # An encoder-decoder's two programs have shapes in common.
        found |= {weights_name(each.type): each for each in weights_of(plan, prompt_rows="rows")}
    return {name: partial(FusedProblem, each) for name, each in found.items()}


def _gpu_problems(
    gpu: Device,
    targets: Sequence[Target],
    model: str | None,
    dtype: Any,
    precision: str | None,
    packed: bool,
    progress: Progress,
) -> tuple[session.Problems, Machine]:
    from tilewright.blas.gpu.operands import check_precision
    from tilewright.tuning import on_gpu

    if model is None:
        check_precision("tune", precision)
        dtypes, shapes = _dtypes(dtype), [_shape(target, packed) for target in targets]
        products = [on_gpu.library_product(gpu, s, dtypes, precision, packed) for s in shapes]
    else:
        executables = executables_of(load(model, precision, gpu.name, progress=progress))
        products = [product for each in executables for product in on_gpu.model_products(each)]
    problems = {each.work.name: partial(on_gpu.GpuProblem, gpu, each) for each in products}
    return problems, on_gpu.machine(gpu)


def _shape_problems(
    targets: Sequence[Target], dtype: Any, precision: str | None, packed: bool
) -> session.Problems:
    rules.check_precision("tune", precision)
    dtypes, shapes = _dtypes(dtype), [_shape(target, packed) for target in targets]
    for m, n, k, _ in shapes:
        # Each operand is copied once, and the result is checked in float64.
        needed = 2 * k * (m + n) * np.dtype(rules.result_type(*dtypes)).itemsize + 32 * m * n
        if needed > (available := available_memory()):
            raise InputError(
                f"tune: {m}x{n}x{k} needs {format_size(needed)} of memory, "
                f"but {format_size(available)} is available"
            )
    return {str(s): partial(LibraryProblem, s, dtypes, precision, packed) for s in shapes}


def _shape(target: Target, packed: bool) -> Shape:
    is_sizes = isinstance(target, tuple | list)
    shape = Shape.parse("x".join(map(str, cast(Any, target))) if is_sizes else str(target))
    return shape._replace(layout=shape.layout[0] + "N") if packed else shape


def _dtypes(dtype: Any) -> tuple[str, str]:
    pair = dtype if isinstance(dtype, tuple | list) else ["float32" if dtype is None else dtype] * 2
    try:
        a, b = (np.dtype(each).name for each in pair)
    except TypeError, ValueError:
        a = b = ""
    if not {a, b} <= {*rules.FLOATS, *BYTES}:
        supported = ", ".join((*rules.FLOATS, *BYTES))
        raise InputError(f"tune: dtype is {dtype!r}, but must be one or two of {supported}")
    return a, b
