"""Runs a graph in NumPy, one operation at a time. It defines what compiled code must compute."""

import numpy as np

from tilewright.ir.graph import Graph, Node
from tilewright.ir.ops import OPS
from tilewright.ir.types import resolve


def evaluate(graph: Graph, *inputs: np.ndarray, real: str = "float32") -> list[np.ndarray]:
    """`real` is the type that stands for float32."""
    values: dict[Node, np.ndarray] = dict(zip(graph.inputs, inputs, strict=True))
    sizes = graph.sizes_of(inputs)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                value = np.asarray(_value(node, values, sizes))
                dtype = real if node.type.dtype == "float32" else node.type.dtype
                value = value if node.type.layout else value.astype(dtype)
                values[node] = value.reshape(resolve(node.type.shape, sizes))
    return [values[node] for node in graph.outputs]


def _value(node: Node, values: dict[Node, np.ndarray], sizes: dict[str, int]) -> object:
    if node.op == "size":
        return sizes[node.attributes["name"]]
    if node.op == "constant":
        stored = node.attributes["value"]
        return stored.unpack() if node.type.layout else stored
    function = OPS[node.op].evaluate
    assert function
    attributes = dict(node.attributes)
    if "shape" in attributes:
        attributes["shape"] = resolve(attributes["shape"], sizes)
    if "count" in attributes:
        (attributes["count"],) = resolve((attributes["count"],), sizes)
    return function(*[values[operand] for operand in node.operands], **attributes)
