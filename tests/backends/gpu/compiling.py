"""Compiles every kernel for one target, with no GPU, and prints what came of each as JSON.

It runs as a script, since Triton cannot compile in a process that interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from triton import knobs

from tilewright import lang as tw
from tilewright.backends.gpu import library
from tilewright.backends.gpu.device import Device
from tilewright.backends.gpu.frame import Scratch, Sizes
from tilewright.backends.gpu.replay import _StoredSizes
from tilewright.backends.gpu.sampling import Sampler
from tilewright.backends.gpu.schedule import Schedule, held_type
from tilewright.backends.gpu.targets import TARGETS
from tilewright.blas.kernels import traced
from tilewright.compiler.plan import make_plan
from tilewright.formats import FLOAT8
from tilewright.formats.float8 import BlockScaled
from tilewright.formats.int4 import INT4_BY_COLUMNS
from tilewright.formats.packed import Packed, by_columns
from tilewright.ir.graph import Graph, Node
from tilewright.ir.paged import cache_shape
from tilewright.ir.types import Type
from tilewright.lang.tensor import constants

TARGET, imagine = TARGETS[sys.argv[1]], Scratch()
WIDTH = 4096


def weights(kind, *shape):
    layout = (
        by_columns(FLOAT8.dtype if kind == "float8" else kind)
        if kind != "int4"
        else INT4_BY_COLUMNS
    )
    packed = layout, shape, np.empty(layout.stack_shape(*shape), layout.format.dtype)
    blocks = int(np.prod(shape[:-2])), shape[-1] // 128, shape[-2] // 128
    return BlockScaled(*packed, np.empty(blocks, "f")) if kind == "float8" else Packed(*packed)


def planned(function, rows, *types):
    """The launches of a function as a graph would have them, with its sizes in memory."""
    inputs = tuple(Node("input", (), Type(each[1:], each[0]), {"name": "x"}) for each in types)
    constants.set({})
    outputs = tuple(each.node for each in function(*map(tw.Tensor, inputs)))
    plan, bounds = make_plan(Graph(inputs, outputs, frozenset(inputs))), {"rows": rows}
    sizes = _StoredSizes(bounds, imagine((32, 4), "int32")) if plan.graph.sizes else Sizes({})
    schedule = Schedule(plan, TARGET, bounds, {})
    outside = {
        node: imagine((sizes.bound(node.type.shape),), held_type(node))
        for node in (*inputs, *(n for n in plan.graph.nodes if n.op == "constant"))
    }
    scales = {
        node: imagine(value.scales.shape, "float32")
        for node in outside
        if isinstance(value := node.attributes.get("value"), BlockScaled)
    }
    results = {plan.buffer(node) for node in plan.results} - outside.keys()
    outside |= {node: imagine((sizes.bound(node.type.shape),), node.type.dtype) for node in results}
    arena = imagine((schedule.placement.byte_count,), "uint8")
    return schedule.launches(sizes, arena, imagine((1,), "int32"), outside, scales)


def gated(kind, rows):
    gate, up = (weights(kind, WIDTH, 14336) for _ in range(2))

    def layer(x):
        x = tw.rms_norm(x, np.ones(WIDTH, "f"))
        x = tw.hadamard(x) if kind == "int8" else x
        return [(x @ gate | tw.silu) * (x @ up)]

    return planned(layer, rows, ("float32", "rows", WIDTH))


def projection(rows):
    down = weights("bfloat16", 14336, WIDTH)
    types = (("float32", "rows", width) for width in (14336, WIDTH))
    return planned(lambda x, residual: [x @ down + residual], rows, *types)


def wide_heads():
    def gradients(*heads):
        return tw.grad(lambda *x: tw.sum(tw.attention(*x, causal=True) ** 2), (0, 1, 2))(*heads)

    launches = planned(gradients, 1, *[("float32", 2, 4, 256, 128)] * 3)
    return [each for each in launches if each.kernel.fn.__name__ == "packed_attention"]


def experts(rows):
    stack = weights("bfloat16", 64, 2048, 768)

    def layer(x, scores):
        shares, choices = tw.top_k(tw.softmax(scores), 8)
        return [tw.routed_matmul(x[:, None], stack, choices) * shares[..., None]]

    return planned(layer, rows, ("float32", "rows", 2048), ("float32", "rows", 64))


def attention(rows, dtype, size, **options):
    def layer(qkv, cos, sin, cache, positions, table):
        q, k = (tw.rope(part, cos, sin) for part in (qkv[:, :32], qkv[:, 32:40]))
        return tw.paged_attention(
            q, k, qkv[:, 40:], cache, 1, positions, positions, table, **options
        )

    heads = ("float32", "rows", 48, size), *[("float32", "rows", size // 2)] * 2
    cache = dtype, *cache_shape(4, 2, 8, size, dtype)
    return planned(layer, rows, *heads, cache, ("int32", "rows"), ("int32", 1, 64))


def encoder(rows):
    projection, bias = weights("float16", 768, 2304), np.ones((12, 9), "f")

    def layer(x, starts):
        qkv = tw.reshape(x @ projection, (-1, 3, 12, 64))
        return [tw.packed_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], starts, bias=bias)]

    return planned(layer, rows, ("float32", "rows", 768), ("int32", "rows"))


def arithmetic(x, table, ids):
    y = tw.round(tw.tanh(x)) - tw.erf(-x) / tw.sqrt(abs(x)) + tw.minimum(tw.exp(x), table[ids])
    mixed = tw.concat([tw.astype(y, "int8"), tw.astype(tw.mean(x, -1, keepdims=True), "int8")], -1)
    return mixed, tw.astype(x, "bfloat16"), tw.sum(x, 0), tw.max(tw.reshape(table, (1, -1)), -1)


def along_lines(x, ids):
    picked = tw.take_along_axis(x, ids, -1)
    added = tw.scatter_add(x, ids[0], picked, -1)
    return (
        added,
        tw.cumsum(x, 0),
        tw.cumsum(ids, 1),
        picked @ picked[0],
        tw.sum(ids),
        tw.max(ids, 0),
    )


def training():
    def loss(table, kernel, ids, mask):
        x = tw.conv(tw.max_pool(table[ids // 2], 2, padding=1), kernel, padding=1)
        x = tw.attention(x, x, x, mask=mask, causal=True)
        return tw.sum(tw.log(tw.dropout(x, 0.1, 0) ** 2 + 1))

    def step(table, kernel, *batch):
        with tw.mixed_precision("bfloat16"):
            gradients = tw.grad(loss, (0, 1))(table, kernel, *batch)
        new = [tw.reuse_tensor(x, x - g) for x, g in zip((table, kernel), gradients, strict=True)]
        return *new, gradients[1] * 2

    types = ("float32", 99, 64), ("float32", 3, 64, 64), ("int64", 8, 510), ("bool", 256, 256)
    return [each for each in planned(step, 1, *types) if hasattr(each.kernel, "fn")]


def product(dtype, precision=None, rows=WIDTH, groups=0, is_masked=False, **options):
    a = imagine((groups if is_masked else 1, rows, WIDTH), dtype)
    b, earlier = library.encode_weights(
        imagine((groups or 1, WIDTH, WIDTH), dtype), precision, TARGET, imagine
    )
    sizes = imagine((groups,), "int32") if groups else None
    out = imagine((groups or 1, rows, WIDTH), "int32" if "int" in dtype else dtype)
    prepared, launches = library.prepare(a, b, out, precision, TARGET, imagine, sizes, is_masked)
    return [*earlier[:1], *launches, library.launch(prepared, TARGET, out, **options)]


def widened_row():
    a, out = (imagine((1, 1, WIDTH), "float32") for _ in range(2))
    b, _ = library.encode_weights(imagine((1, WIDTH, WIDTH), "float16"), None, TARGET, imagine)
    prepared, _ = library.prepare(a, b, out, None, TARGET, imagine, None, False)
    return [library.launch(prepared, TARGET, out)]


def sampler():
    chooser = Sampler(Device(torch.device("cpu"), TARGET), 151936)
    return [chooser.launch(imagine((151936,), "float32"), imagine((1,), "int32"))]


BIAS = imagine((WIDTH,), "bfloat16").expand(1, WIDTH, WIDTH)
CASES = {
    **{
        f"{kind} layer, {rows} rows": lambda kind=kind, rows=rows: gated(kind, rows)
        for kind in ("bfloat16", "int8", "float8")
        for rows in (16, 2048)
    },
    "int4 layer, 1 row": lambda: gated("int4", 1),
    "int4 layer, 16 rows": lambda: gated("int4", 16),
    "int4 layer, 2048 rows": lambda: gated("int4", 2048),
    "attention on bytes": lambda: attention(1, "int8", 128),
    "projection": lambda: projection(2048),
    "experts": lambda: experts(4),
    "prompt attention": lambda: attention(2048, "bfloat16", 128),
    "decode attention": lambda: attention(1, "float16", 64, window=900, bias=np.ones((32, 9), "f")),
    "encoder": lambda: encoder(512),
    "arithmetic": lambda: planned(
        arithmetic, 1 << 16, ("float32", "rows", 70), ("float32", 9000, 70), ("int64", "rows")
    ),
    "along lines": lambda: planned(along_lines, 1, ("float32", 9000, 70), ("int64", 9000, 5)),
    "short named lines": lambda: planned(
        lambda x: [tw.softmax(x), tw.prod(tw.stack([x, x]), -1)], 1, ("float32", 9000, "rows")
    ),
    "bfloat16 product": lambda: product("bfloat16", bias=BIAS, activation=traced("gelu")),
    "float32 product": lambda: product("float32", alpha=2.0, beta=0.5),
    "float32 product of a row": widened_row,
    "float64 product": lambda: product("float64", activation=traced("tanh")),
    "tf32 product": lambda: product("float32", "tf32"),
    "uint8 product": lambda: product("uint8"),
    "grouped float8 product": lambda: product("bfloat16", "float8", groups=8),
    "masked float16 product": lambda: product("float16", rows=64, groups=64, is_masked=True),
    "sampler": sampler,
    "training": training,
    "training, wide heads": wide_heads,
}


if sys.argv[1] == "sm_80":  # it differs from sm_90 only in how it multiplies
    for name in ("arithmetic", "along lines", "short named lines", "sampler"):
        del CASES[name]
if sys.argv[1] != "sm_90":  # it takes a third of the time, and has no template of its own
    del CASES["training"], CASES["training, wide heads"]


def stack_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def spills(kernel):
    """Of registers, among an NVIDIA kernel's matrix instructions."""
    if TARGET.backend != "cuda" or not stack_bytes(kernel):  # disassembling takes a second
        return 0
    main_loop = re.search(r"\b[HIQD]G?MMA.*\b[HIQD]G?MMA", kernel.asm["sass"], re.DOTALL)
    return len(re.findall(r"\b(?:STL|LDL)", main_loop[0])) if main_loop else 0


def facts(launch):
    kernel = launch.compile(TARGET)
    text = kernel.asm[TARGET.assembly]
    return {
        "kernel": launch.kernel.fn.__name__,
        "shared_bytes": kernel.metadata.shared,
        "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)[\w.]*", text))),
        "has_tma": "cp.async.bulk.tensor" in text,
        "rows": launch.named.get("ROWS") or launch.named.get("QUERIES"),
        "is_pipelined": "cp.async" in text,
        "spills": spills(kernel) if "mma" in text else 0,
        "stack_bytes": stack_bytes(kernel) if TARGET.backend == "cuda" else 0,
        "fetches_widely": bool(re.search(r"cp\.async\.cg.*, 0x10\b", text)),
        "may_fuse": bool(re.search(r"\bmul\.f32", text)),  # unlike mul.rn.f32
    }


if __name__ == "__main__":
    print(json.dumps({name: list(map(facts, make())) for name, make in CASES.items()}))
