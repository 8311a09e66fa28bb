"""Gemma 3's text model (Gemma Team, 2025), as transformers' Gemma3ForCausalLM defines it.

It is a Llama with a norm on both sides of each sublayer, and on queries and keys. Five local
layers, which see a sliding window, come before each global one, and the two differ in RoPE.
"""

import math
import re
from typing import Any, NamedTuple

from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.batch import Batch
from tilewright.models.config import Config
from tilewright.models.llama import FULL, SLIDING, Attention, GatedMlp, Llama
from tilewright.models.rope import Rope, rope_frequencies


class Block(NamedTuple):
    attention: Attention
    post_attention_norm: Any
    mlp_norm: Any
    mlp: GatedMlp
    post_mlp_norm: Any


class Gemma3(Llama):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    # The published configs of the larger models leave most of these out.
    defaults = Config(
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
            "bos_token_id": 2,
        }
    )
    activation_setting = "hidden_activation", "gelu_pytorch_tanh"
    normalises_heads = True

    def __init__(self, config: Config) -> None:
        config.require("use_bidirectional_attention", False)
        config.require("attn_logit_softcapping")
        config.require("final_logit_softcapping")
        super().__init__(config)
        self.scale = self.config.integer("query_pre_attn_scalar") ** -0.5

    def layer_windows(self) -> list[int | None]:
        period = self.config.integer("sliding_window_pattern", 6)
        window = self.config.integer("sliding_window", None)
        return self.mixed_windows(window, lambda layer: (layer + 1) % period != 0)

    def positions(self) -> tuple[list[Rope], int]:
        config, by_type = self.config, self.config.section("rope_parameters")
        if by_type.values and by_type.values.keys().isdisjoint([FULL, SLIDING]):
            raise ModelError("config.json sets rope_parameters, but not for each type of layer")

        def rope(settings: dict[str, Any], theta: float) -> Rope:
            own = {"rope_scaling": None, "rope_parameters": settings, "rope_theta": theta}
            return rope_frequencies(Config(config.values | own), self.head_size)

        local = rope(by_type.section(SLIDING).values, config.number("rope_local_base_freq", 1e4))
        scaled = by_type.section(FULL).values | config.section("rope_scaling").values
        overall = rope(scaled, config.number("rope_theta", 1e6))
        # Unlike a Llama's, the stated context already counts the scaling.
        context: int = config.integer("max_position_embeddings")
        return [local if window else overall for window in self.windows], context

    def has_bias(self, product: str) -> bool:
        return product != "mlp" and super().has_bias(product)

    def block(self, name: str, layer: int) -> Block:
        return Block(
            attention=self.attention(name),
            post_attention_norm=self.norm_weight(f"{name}.post_attention_layernorm"),
            mlp_norm=self.norm_weight(f"{name}.pre_feedforward_layernorm"),
            mlp=self.mlp(f"{name}.mlp", layer),
            post_mlp_norm=self.norm_weight(f"{name}.post_feedforward_layernorm"),
        )

    def embed(self, w: Any, batch: Batch[Tensor]) -> Tensor:
        return super().embed(w, batch) * math.sqrt(self.width)

    def after_attention(self, x: Tensor, context: Tensor, w: Block) -> Tensor:
        x = x + self.norm(w.attention.out(context), w.post_attention_norm)
        return x + self.norm(w.mlp(self.norm(x, w.mlp_norm)), w.post_mlp_norm)

    def norm(self, x: Tensor, w: Any) -> Tensor:
        return super().norm(x, 1 + w)


class MultimodalGemma3(Gemma3):
    """The text model inside a checkpoint that also reads images."""

    def __init__(self, config: Config) -> None:
        text = config.section("text_config")
        text.require("model_type", "gemma3_text")
        outer = {
            "architectures": config.get("architectures"),
            "tie_word_embeddings": config.values.get("tie_word_embeddings", True),
        }
        super().__init__(Config(text.values | outer))

    def rename(self, name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
            return None
        name = name.replace("language_model.lm_head.", "lm_head.")
        return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)
