"""One call of a Triton kernel, which can be run here or compiled for any target."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import create_function_from_signature

from tilewright.backends.gpu.targets import Target


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def warps_for(elements: int, target: Target, each: int = 16) -> int:
    """So many that a thread has about `each` elements of a tile."""
    return min(max(elements // (each * target.warp_size), 1), 512 // target.warp_size)


class Launch:
    """`named` has the kernel's compile-time arguments, `num_warps` and `num_stages`."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        # Fused, `x * c - max(x * c)` would be the product's rounding error and not 0, which gives
        # NaN in a softmax. So kernels ask for each `tl.fma`, and round as the interpreter does.
        self.named: dict[str, Any] = named | {"enable_fp_fusion": False}

    def run(self) -> None:
        while all(self.grid):
            try:
                self.kernel.run(*self.arguments, grid=self.grid, warmup=False, **self.named)
                return
            except OutOfResources:  # only the compiler knows all that takes shared memory
                if self.named.get("num_stages", 3) <= 1:
                    raise
                self.named["num_stages"] = self.named.get("num_stages", 3) - 1

    def compile(self, target: Target) -> Any:
        """Needs no GPU. Triton's own binder specialises the arguments, as it does to launch."""
        gpu = GPUTarget(target.backend, target.arch, target.warp_size)
        kernel, backend = self.kernel, make_backend(gpu)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *types = kernel._pack_args(
            backend, self.named, *bind(*self.arguments, **self.named)
        )
        return triton.compile(ASTSource(kernel, *types), gpu, vars(options))
