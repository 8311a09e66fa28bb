"""Llama (Touvron and others, 2023), as transformers' LlamaForCausalLM defines it."""

from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.base import Decoder
from tilewright.models.batch import Batch
from tilewright.models.config import Config
from tilewright.models.rope import context_length, rope_frequencies
from tilewright.models.weights import Linear, OutputMatrix, Table, Vector, linear

MAX_LAYERS = 1024
ACTIVATIONS = {"silu": tw.silu, "swish": tw.silu, "gelu": tw.gelu, "relu": tw.relu}


class Block(NamedTuple):
    attention_norm: Any
    qkv: Linear
    out: Linear
    mlp_norm: Any
    gate: Linear
    up: Linear
    down: Linear


class Parameters(NamedTuple):
    embedding: Any
    blocks: list[Block]
    norm: Any
    output: Any


class Llama(Decoder):
    def __init__(self, config: Config) -> None:
        config.require("architectures", ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
        config.require("hidden_act", *ACTIVATIONS)
        config.require("rope_interleaved", False)
        config.require("sliding_window")
        self.config = config
        self.vocabulary = config.integer("vocab_size")
        self.width = config.integer("hidden_size")
        self.layers = config.integer("num_hidden_layers")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_size = config.integer("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            raise ModelError(
                "config.json needs num_attention_heads to be a multiple of num_key_value_heads, "
                f"and an even head size, but has {self.heads}, {self.kv_heads} and {self.head_size}"
            )
        if self.layers > MAX_LAYERS:
            raise ModelError(f"config.json sets num_hidden_layers above the limit of {MAX_LAYERS}")
        self.context = context_length(config)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.activation = ACTIVATIONS[config.text("hidden_act", "silu")]
        self.frequencies, self.rope_factor = rope_frequencies(config, self.head_size)

    def rename(self, name: str) -> str | None:
        # Older checkpoints store RoPE's frequencies, which follow from the config.
        return None if "inv_freq" in name else name

    def parameters(self) -> Parameters:
        embedding, output = "model.embed_tokens.weight", "lm_head.weight"
        tied = self.config.flag("tie_word_embeddings", False)
        return Parameters(
            Table({embedding: self.vocabulary}, (self.width,), output if tied else None),
            [self._block_parameters(f"model.layers.{layer}") for layer in range(self.layers)],
            Vector({"model.norm.weight": self.width}),
            OutputMatrix({output: self.vocabulary}, (self.width,), embedding if tied else None),
        )

    def _block_parameters(self, block: str) -> Block:
        width, hidden = self.width, self.config.integer("intermediate_size")
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        attention, attention_bias = f"{block}.self_attn", self.config.flag("attention_bias", False)
        mlp, mlp_bias = f"{block}.mlp", self.config.flag("mlp_bias", False)
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        return Block(
            attention_norm=Vector({f"{block}.input_layernorm.weight": width}),
            qkv=linear(qkv, width, attention_bias),
            out=linear({f"{attention}.o_proj": width}, q, attention_bias),
            mlp_norm=Vector({f"{block}.post_attention_layernorm.weight": width}),
            gate=linear({f"{mlp}.gate_proj": hidden}, width, mlp_bias),
            up=linear({f"{mlp}.up_proj": hidden}, width, mlp_bias),
            down=linear({f"{mlp}.down_proj": width}, hidden, mlp_bias),
        )

    def forward(self, w: Parameters, batch: Batch[Tensor], cache: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the batch's output rows, and the updated cache."""
        x = tw.astype(tw.take(w.embedding, batch.tokens), "float32")
        angles = batch.positions[:, None] * self.frequencies
        cos, sin = tw.cos(angles) * self.rope_factor, tw.sin(angles) * self.rope_factor
        place = batch.positions, batch.sequences, batch.page_table

        for layer, block in enumerate(w.blocks):
            q, k, v = self._split_heads(block.qkv(tw.rms_norm(x, block.attention_norm, self.eps)))
            q, k = tw.rope(q, cos, sin), tw.rope(k, cos, sin)
            context, cache = tw.paged_attention(q, k, v, cache, layer, *place)
            context = tw.reshape(context, (-1, self.heads * self.head_size))
            if (
                layer == self.layers - 1
            ):  # the other rows were only needed for their keys and values
                x, context = x[batch.outputs], context[batch.outputs]
            x = x + block.out(context)
            h = tw.rms_norm(x, block.mlp_norm, self.eps)
            x = x + block.down((block.gate(h) | self.activation) * block.up(h))

        return tw.rms_norm(x, w.norm, self.eps) @ w.output, cache

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = tw.reshape(qkv, (-1, self.heads + 2 * self.kv_heads, self.head_size))
        return (
            heads[:, : self.heads],
            heads[:, self.heads : -self.kv_heads],
            heads[:, -self.kv_heads :],
        )
