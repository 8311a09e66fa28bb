"""Generates the functions of a plan's kernels. Kernels of the same structure share them."""

from collections.abc import Callable, Mapping
from functools import partial

from tilewright.backends.cpu import gemm, general_gemm
from tilewright.backends.cpu.attention import Attention
from tilewright.backends.cpu.attention_gradient import AttentionGradient
from tilewright.backends.cpu.builder import Builder, Module
from tilewright.backends.cpu.frame import Frame, Stage, Template, Tile, product
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.join import Join
from tilewright.backends.cpu.kv_cache import WriteCache
from tilewright.backends.cpu.map_kernel import MapKernel
from tilewright.backends.cpu.packed_attention import PackedAttention
from tilewright.backends.cpu.routed_gemm import RoutedGemm
from tilewright.backends.cpu.scan import Scan
from tilewright.backends.cpu.scatter import ScatterAdd, ScatterAlong
from tilewright.backends.cpu.values import Int, Pointer, Value
from tilewright.backends.cpu.walker import COUNT_PARAMETERS, TILE_PARAMETERS
from tilewright.compiler.fusion import Kernel
from tilewright.compiler.plan import Plan
from tilewright.compiler.records import Settings
from tilewright.errors import InputError
from tilewright.ir.ops import COLLECTIVES
from tilewright.ir.types import HALF_TYPES


class _OnTheHost(Template):
    def stages(self) -> list[Stage]:
        return []


TEMPLATES: dict[str, Callable[[Kernel, Isa], Template]] = {
    "map": MapKernel,
    "attention": Attention,
    "packed_attention": PackedAttention,
    "write_cache": WriteCache,
    "attention_gradient": AttentionGradient,
    "general_gemm": general_gemm.GeneralGemm,
    "cumsum": Scan,
    "join": Join,
    "scatter_add": ScatterAdd,
    "scatter_along": ScatterAlong,
    **dict.fromkeys(COLLECTIVES, _OnTheHost),
}


class Code:
    def __init__(self, plan: Plan, isa: Isa, tuned: Mapping[str, Settings] | None = None) -> None:
        """`tuned` takes the place of the GEMM template's records."""
        if tuned is None:
            has_weights = any(node.type.layout for node in plan.graph.nodes)
            tuned = gemm.records(isa).read() if has_weights else {}
        kinds: dict[str, Callable[[Kernel, Isa], Template]] = TEMPLATES | {
            "gemm": partial(gemm.Gemm, tuned=tuned),
            "routed_gemm": partial(RoutedGemm, tuned=tuned),
        }
        caches = (
            k.root.operands[0] for k in plan.kernels if k.template in ("attention", "write_cache")
        )
        if any(cache.type.dtype in HALF_TYPES for cache in caches):
            raise InputError("on the CPU, a KV cache is float32, int16 or int8")
        self._sizes = plan.graph.sizes
        distinct: dict[str, Template] = {}
        self.templates: list[Template] = []
        for kernel in plan.kernels:
            key = kernel.structure
            if key not in distinct:
                is_general = kernel.template == "gemm" and general_gemm.suits(kernel)
                distinct[key] = kinds["general_gemm" if is_general else kernel.template](
                    kernel, isa
                )
            self.templates.append(distinct[key])
        settings = [each.settings for each in distinct.values() if isinstance(each, gemm.Gemm)]
        self.identity = self._sizes, list(distinct), settings
        # The names of each stage's two functions. A kernel with an empty result has no stages.
        self.functions: dict[Template, list[tuple[str, str]]] = {}
        for number, template in enumerate(distinct.values()):
            name = f"{template.kernel.template}{number}"
            empty = all(0 in node.type.shape for node in template.kernel.writes)
            stages = range(0 if empty else len(template.stages()))
            self.functions[template] = [(f"{name}_count{i}", f"{name}_tile{i}") for i in stages]

    @property
    def exports(self) -> list[str]:
        return [name for stages in self.functions.values() for pair in stages for name in pair]

    def emit(self, module: Module) -> None:
        for template, names in self.functions.items():
            for (count, tile), stage in zip(names, template.stages(), strict=False):
                context = template.kernel, stage
                module.define(count, COUNT_PARAMETERS, partial(self._count, *context))
                module.define(tile, TILE_PARAMETERS, partial(self._tile, *context))

    def _count(self, kernel: Kernel, stage: Stage, k: Builder, *where: Pointer) -> Int:
        frame = Frame(k, kernel, self._sizes, *where)
        k.return_if(k.value(sum(product(frame.shape(node)) for node in kernel.writes)).equals(0))
        return stage.tiles(frame)

    def _tile(
        self,
        kernel: Kernel,
        stage: Stage,
        k: Builder,
        words: Pointer,
        buffers: Pointer,
        number: Value,
        thread: Value,
        is_first: Value,
    ) -> None:
        stage.emit(
            Frame(k, kernel, self._sizes, words, buffers), Tile(number, thread, is_first > 0)
        )
