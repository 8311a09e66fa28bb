"""What the kernels' cost model makes of a product."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.cpu.matmul.job import ALGORITHMS, TRANSPOSED
from tilewright.blas import algorithms, rules
from tilewright.blas.dense import Product
from tilewright.blas.options import options_for
from tilewright.errors import ShapeError


class Plan(NamedTuple):
    """How the kernels would compute a product."""

    algorithm: str
    is_transposed: bool  # whether as b.T @ a.T
    threads: int
    tile_rows: int
    tile_columns: int
    block_depth: int
    group_columns: int
    prefetch: int
    rows: int  # in a register tile
    unroll: int
    cycles: int  # from start to end, by the cost model
    parts: int  # into which K is cut


def plan(a: Any, b: Any, precision: str | None = None, algorithm: str | None = None) -> Plan:
    """What `matmul` would ask of the kernels. Nothing is computed."""
    product = Product("plan", a, b, precision)
    shape = rules.result_shape("plan", product.a.shape, product.b.shape)
    if not math.prod(shape):
        raise ShapeError(f"plan: the result is empty: {shape}")
    algorithms.check_name(algorithm)
    return plan_into(product, np.empty(shape, product.result_type), algorithm)


def plan_into(product: Product, out: np.ndarray, algorithm: str | None = None) -> Plan:
    options = options_for(algorithm)
    options["only_plan"] = 1
    product.run(out, None, options)
    settings = options["job"]["settings"]
    is_transposed = bool(settings["orientation"] == TRANSPOSED)
    sizes = (int(settings[field]) for field in Plan._fields[2:])
    return Plan(ALGORITHMS[settings["algorithm"] - 1], is_transposed, *sizes)
