"""Llama (Touvron and others, 2023), and the families that differ from it by a flag.

Mistral (Jiang and others, 2023) attends within a sliding window. Qwen2 (Yang and others, 2024)
adds biases to queries, keys and values. Qwen3 (2025) normalises queries and keys instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.activations import Activation, activation
from tilewright.models.base import layer_count
from tilewright.models.batch import Batch
from tilewright.models.config import Config
from tilewright.models.decoder import Heads, Parameters, Stack
from tilewright.models.rope import Rope, context_length, rope_frequencies
from tilewright.models.weights import Linear, Vector, linear

FULL, SLIDING = "full_attention", "sliding_attention"


class Attention(NamedTuple):
    norm: Any
    qkv: Linear
    q_norm: Any
    k_norm: Any
    out: Linear


class GatedMlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.down((self.gate(x) | self.activation) * self.up(x))


class Block(NamedTuple):
    attention: Attention
    mlp_norm: Any
    mlp: Any  # a GatedMlp, or a mixture of them


class Llama(Stack):
    architectures: Sequence[str] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    activation_setting = "hidden_act", "silu"
    normalises_heads = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        config.require("rope_interleaved", False)
        self.vocabulary = config.integer("vocab_size")
        self.width = config.integer("hidden_size")
        self.layers = layer_count(config, "num_hidden_layers")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_size = config.integer("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            raise ModelError(
                "config.json needs num_attention_heads to be a multiple of num_key_value_heads, "
                f"and an even head size, but has {self.heads}, {self.kv_heads} and {self.head_size}"
            )
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.activation = activation(config, *self.activation_setting)
        self.windows = self.layer_windows()
        self.ropes, self.context = self.positions()

    def layer_windows(self) -> list[int | None]:
        self.config.require("sliding_window")
        return self.same_windows(None)

    def same_windows(self, window: int | None) -> list[int | None]:
        """For a family whose layers are all of one type."""
        self.config.require("layer_types", [SLIDING if window else FULL] * self.layers)
        return [window] * self.layers

    def mixed_windows(self, window: int | None, slides: Callable[[int], bool]) -> list[int | None]:
        """The windows by `layer_types`. Older configs have none, and follow the rule `slides`."""
        implied = [SLIDING if window and slides(layer) else FULL for layer in range(self.layers)]
        kinds = self.config.choices("layer_types", [FULL, SLIDING], implied)
        if len(kinds) != self.layers:
            raise ModelError(f"config.json has {len(kinds)} layer_types for {self.layers} layers")
        if SLIDING in kinds and not window:
            raise ModelError(f"config.json has {SLIDING} in layer_types, but no sliding_window")
        return [window if kind == SLIDING else None for kind in kinds]

    def positions(self) -> tuple[list[Rope], int]:
        """Each layer's RoPE, and the context that they allow."""
        rope = rope_frequencies(self.config, self.head_size)
        return [rope] * self.layers, context_length(self.config)

    def has_bias(self, product: str) -> bool:
        """For "qkv", "out" or "mlp"."""
        return self.config.flag("mlp_bias" if product == "mlp" else "attention_bias", False)

    def rename(self, name: str) -> str | None:
        # Older checkpoints store RoPE's frequencies, which follow from the config.
        return None if "inv_freq" in name else name

    def parameters(self) -> Parameters:
        embedding, output = self.token_weights("model.embed_tokens.weight", "lm_head.weight")
        blocks = [self.block(f"model.layers.{layer}", layer) for layer in range(self.layers)]
        return Parameters(embedding, blocks, self.norm_weight("model.norm"), output)

    def block(self, name: str, layer: int) -> Any:
        mlp_norm = self.norm_weight(f"{name}.post_attention_layernorm")
        return Block(self.attention(name), mlp_norm, self.mlp(f"{name}.mlp", layer))

    def attention(self, block: str) -> Attention:
        name = f"{block}.self_attn"
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        qkv = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        q_norm, k_norm = (
            Vector({f"{name}.{norm}.weight": self.head_size}) if self.normalises_heads else None
            for norm in ("q_norm", "k_norm")
        )
        return Attention(
            norm=self.norm_weight(f"{block}.input_layernorm"),
            qkv=linear(qkv, self.width, self.has_bias("qkv")),
            q_norm=q_norm,
            k_norm=k_norm,
            out=linear({f"{name}.o_proj": self.width}, q, self.has_bias("out")),
        )

    def mlp(self, name: str, layer: int) -> Any:
        hidden, has_bias = self.config.integer("intermediate_size"), self.has_bias("mlp")
        return GatedMlp(
            gate=linear({f"{name}.gate_proj": hidden}, self.width, has_bias),
            up=linear({f"{name}.up_proj": hidden}, self.width, has_bias),
            down=linear({f"{name}.down_proj": self.width}, hidden, has_bias),
            activation=self.activation,
        )

    def norm_weight(self, name: str) -> Vector:
        return Vector({f"{name}.weight": self.width})

    def embed(self, w: Any, batch: Batch[Tensor]) -> Tensor:
        return tw.astype(tw.take(w, batch.tokens), "float32")

    def before_attention(self, x: Tensor, w: Any, layer: int, positions: Tensor) -> Heads:
        q, k, v = self.split_heads(w.attention.qkv(self.norm(x, w.attention.norm)))
        if self.normalises_heads:
            q, k = self.norm(q, w.attention.q_norm), self.norm(k, w.attention.k_norm)
        cos, sin = self.ropes[layer].at(positions)  # the compiler merges the layers' copies
        return tw.rope(q, cos, sin), tw.rope(k, cos, sin), v

    def after_attention(self, x: Tensor, context: Tensor, w: Any) -> Tensor:
        x = x + w.attention.out(context)
        result: Tensor = x + w.mlp(self.norm(x, w.mlp_norm))
        return result

    def norm(self, x: Tensor, w: Any) -> Tensor:
        return tw.rms_norm(x, w, self.eps)


class Mistral(Llama):
    architectures: Sequence[str] = ("MistralForCausalLM", "MinistralForCausalLM")
    defaults = Config(
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    )

    def layer_windows(self) -> list[int | None]:
        return self.mixed_windows(self.config.integer("sliding_window", None), lambda layer: True)

    def has_bias(self, product: str) -> bool:
        return False


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM",)
    defaults = Config(
        {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
    )

    def layer_windows(self) -> list[int | None]:
        first = self.config.number("max_window_layers", 28)
        return self.mixed_windows(self.window(), lambda layer: layer >= first)

    def window(self) -> int | None:
        is_used = self.config.flag("use_sliding_window", False)
        return self.config.integer("sliding_window", None) if is_used else None

    def has_bias(self, product: str) -> bool:
        return product == "qkv"


class Qwen3(Qwen2):
    architectures = ("Qwen3ForCausalLM",)
    defaults = Config(Qwen2.defaults.values | {"head_dim": 128})
    normalises_heads = True

    def has_bias(self, product: str) -> bool:
        return product != "mlp" and self.config.flag("attention_bias", False)
