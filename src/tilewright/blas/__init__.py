"""Matrix products for people who just have matrices, and what it takes to extend them."""

from tilewright.blas.algorithms import Algorithm, register_algorithm
from tilewright.blas.packed import PackedMatrix, pack
from tilewright.blas.planning import Plan, plan
from tilewright.blas.products import gemm, grouped_matmul, matmul
from tilewright.blas.strassen import Strassen
from tilewright.blas.symmetric import Symmetric
from tilewright.formats import Format
from tilewright.formats.packed import Layout, Strides

register_algorithm(Strassen())
register_algorithm(Symmetric())

__all__ = [
    "Algorithm",
    "Format",
    "Layout",
    "PackedMatrix",
    "Plan",
    "Strides",
    "gemm",
    "grouped_matmul",
    "matmul",
    "pack",
    "plan",
    "register_algorithm",
]
