"""Writes a bfloat16 checkpoint with Llama-3.2-3B's shapes and random weights."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

LAYERS, WIDTH, HIDDEN, VOCABULARY = 28, 3072, 8192, 128256
HEADS, KV_HEADS, HEAD_WIDTH = 24, 8, 128
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_WIDTH,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
MATRICES = {
    "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def shards() -> Iterator[dict[str, np.ndarray]]:
    """The embedding, then one layer at a time, so that the model is never in memory whole."""
    rng = np.random.default_rng(0)
    # Picking from a table is several times faster than drawing three billion normal values.
    table = rng.normal(0, 0.02, 2**16).astype(bfloat16)
    ones = np.ones(WIDTH, bfloat16)

    def matrix(rows: int, columns: int) -> np.ndarray:
        values: np.ndarray = np.empty((rows, columns), bfloat16)
        for block in np.split(values, rows // 64):
            table.take(rng.integers(2**16, size=block.shape, dtype=np.uint16), out=block)
        return values

    yield {"model.embed_tokens.weight": matrix(VOCABULARY, WIDTH), "model.norm.weight": ones}
    for layer in range(LAYERS):
        weights = {name: matrix(*shape) for name, shape in MATRICES.items()}
        weights |= {"input_layernorm": ones, "post_attention_layernorm": ones}
        yield {f"model.layers.{layer}.{name}.weight": value for name, value in weights.items()}


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards(), 1):
        name = f"model-{number:05}-of-{LAYERS + 1:05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, name)
        size += sum(value.nbytes for value in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    # Last, so that a folder with a config is a complete one.
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
