"""Writes a BERT checkpoint for ONNX Runtime, in float32 and int8: `to_onnx CHECKPOINT FOLDER`.

The graph is built from ONNX Runtime's fused operators. Its optimiser finds those only in the
patterns of certain exporters, and leaves a slower graph without complaint when it does not.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel

INPUTS = "input_ids", "token_type_ids", "attention_mask"
FUSED = "com.microsoft"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def add(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """An input is a value's name or a weight. Returns the output's name, or a list of them."""
        names = [f"{operator}.{len(self.nodes)}.{index}" for index in range(outputs)]
        sources = [value if isinstance(value, str) else self._weight(value) for value in inputs]
        domain = "" if operator == "MatMul" else FUSED
        node = helper.make_node(operator, sources, names, names[0], domain=domain, **attributes)
        self.nodes.append(node)
        return names if outputs > 1 else names[0]

    def _weight(self, value: Any) -> str:
        name = f"weight.{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.ascontiguousarray(value), name))
        return name


def fused(bert: Any) -> Any:
    graph = Graph()
    epsilon, heads = bert.config.layer_norm_eps, bert.config.num_attention_heads

    def project(x: str, residual: str, output: Any) -> Any:
        product = graph.add("MatMul", x, output.dense.weight.T)
        weights = output.LayerNorm.weight, output.LayerNorm.bias, output.dense.bias
        return graph.add("SkipLayerNormalization", product, residual, *weights, epsilon=epsilon)

    ids, types, mask = INPUTS
    e = bert.embeddings
    parts = e.word_embeddings, e.position_embeddings, e.token_type_embeddings, e.LayerNorm
    weights = *(part.weight for part in parts), e.LayerNorm.bias
    x, lengths = graph.add(
        "EmbedLayerNormalization", ids, types, *weights, mask, outputs=2, epsilon=epsilon
    )
    for layer in bert.encoder.layer:
        attention, up = layer.attention.self, layer.intermediate.dense
        qkv = attention.query, attention.key, attention.value
        weight, bias = np.vstack([p.weight for p in qkv]).T, np.hstack([p.bias for p in qkv])
        context = graph.add("Attention", x, weight, bias, lengths, num_heads=heads)
        x = project(context, x, layer.attention.output)
        hidden = graph.add("BiasGelu", graph.add("MatMul", x, up.weight.T), up.bias)
        x = project(hidden, x, layer.output)

    shape = ["texts", "tokens"]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT32, shape) for name in INPUTS]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, [*shape, bert.config.hidden_size])
    return helper.make_model(
        helper.make_graph(graph.nodes, "bert", inputs, [output], graph.weights),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(FUSED, 1)],
        ir_version=8,
    )


def main(checkpoint: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    bert = AutoModel.from_pretrained(checkpoint).requires_grad_(False)
    onnx.save(fused(bert), folder / "fp32.onnx")
    quantize_dynamic(
        folder / "fp32.onnx",
        folder / "int8.onnx",
        per_channel=True,
        reduce_range=True,  # 8-bit weights saturate without VNNI
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
