"""The back end of `torch.compile`. PyTorch makes the graphs pure and derives the backward one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tilewright.errors import InputError
from tilewright.interop.pytorch.compiled import Compiled
from tilewright.interop.pytorch.decompositions import decompositions
from tilewright.interop.pytorch.frozen import Freezer


def compile_graph(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
    """The entry point that `backend="tilewright"` names."""
    if settings:
        raise InputError(
            f"the tilewright back end takes no {' or '.join(settings)}: "
            "to freeze or quantise weights, use tw.interop.freeze"
        )
    return _compile(None, module, examples)


def compile_frozen(
    model: Callable[..., Any], precision: str | None, calibration: Iterable[Any], **options: Any
) -> Callable[..., Any]:
    backend = partial(_compile, Freezer(precision, model, calibration))
    # Other frozen models of the same class must not use up this one's recompilations.
    return torch.compile(model, backend=backend, **{"isolate_recompiles": True, **options})


def _compile(freezer: Freezer | None, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
    visible = 0

    def split(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        nonlocal visible
        if freezer:
            raise InputError("a frozen model gives no gradients: call it under torch.no_grad()")
        visible = num_fwd_outputs
        return min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=visible, **options
        )

    return aot_autograd(
        inference_compiler=lambda graph, _: Compiled(graph, freezer, None),
        fw_compiler=lambda graph, _: Compiled(graph, None, visible),
        bw_compiler=lambda graph, _: Compiled(graph, None, None),
        partition_fn=split,
        decompositions=decompositions(),
    )(module, examples)
