"""Mixtures of experts: Mixtral (Jiang and others, 2024) and Qwen3-MoE (Yang and others, 2025).

They are Mistral and Qwen3 with many MLPs in place of one. A router sends each token to a few.
"""

from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.lang import Tensor
from tilewright.models.activations import Activation
from tilewright.models.base import MAX_LAYERS
from tilewright.models.config import Config
from tilewright.models.llama import Llama, Mistral, Qwen3
from tilewright.models.weights import ExactMatrix, Fused, experts

MAX_EXPERTS = 1024


class Mixture(NamedTuple):
    router: Any
    gate: Any
    up: Any
    down: Any
    activation: Activation
    active: int  # experts for each token
    normalises: bool  # whether their shares are scaled to a sum of 1

    def __call__(self, x: Tensor) -> Tensor:
        shares, choices = self.route(x @ self.router)
        x = x[:, None]
        gate, up = tw.routed_matmul(x, self.gate, choices), tw.routed_matmul(x, self.up, choices)
        answers = tw.routed_matmul((gate | self.activation) * up, self.down, choices)
        answers = answers * shares[..., None]
        # Unlike `tw.sum` along this axis, the additions share a kernel with the residual's.
        return sum((answers[:, choice] for choice in range(1, self.active)), answers[:, 0])

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The shares and the numbers of each token's experts."""
        if not self.normalises:
            return tw.top_k(tw.softmax(scores), self.active)
        best, choices = tw.top_k(scores, self.active)
        return tw.softmax(best), choices


def mixture(
    model: Llama,
    name: str,
    modules: tuple[str, str, str],
    count: int,
    hidden: int,
    normalises: bool,
) -> Mixture:
    """`modules` are the checkpoint's names for an expert's gate, up and down matrices."""
    width, active = model.width, model.config.count("num_experts_per_tok", count)
    gate, up, down = (
        [f"{name}.experts.{expert}.{module}.weight" for expert in range(count)]
        for module in modules
    )
    return Mixture(
        # Never quantised: it is small, and a slight error can change the choice of experts.
        router=ExactMatrix({f"{name}.gate.weight": count}, (width,)),
        gate=experts(gate, hidden, width, Fused(f"{name}.experts.gate_up_proj", 0, 2)),
        up=experts(up, hidden, width, Fused(f"{name}.experts.gate_up_proj", 1, 2)),
        down=experts(down, width, hidden, Fused(f"{name}.experts.down_proj")),
        activation=model.activation,
        active=active,
        normalises=normalises,
    )


class Mixtral(Mistral):
    architectures = ("MixtralForCausalLM",)
    defaults = Config(
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        }
    )

    def layer_windows(self) -> list[int | None]:
        return self.same_windows(self.config.integer("sliding_window", None))

    def rename(self, name: str) -> str | None:
        return super().rename(name.replace(".block_sparse_moe.", ".mlp."))

    def mlp(self, name: str, layer: int) -> Mixture:
        config = self.config
        count = config.count(config.spelling("num_local_experts", "num_experts"), MAX_EXPERTS)
        hidden: int = config.integer("intermediate_size")
        return mixture(self, name, ("w1", "w3", "w2"), count, hidden, normalises=True)


class Qwen3Moe(Qwen3):
    architectures = ("Qwen3MoeForCausalLM",)
    defaults = Config(
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        }
    )

    def layer_windows(self) -> list[int | None]:
        return self.same_windows(self.window())

    def mlp(self, name: str, layer: int) -> Any:
        config = self.config
        dense = config.choices("mlp_only_layers", range(MAX_LAYERS), [])
        if layer in dense or (layer + 1) % config.integer("decoder_sparse_step", 1):
            return super().mlp(name, layer)
        count = config.count(config.spelling("num_experts", "num_local_experts"), MAX_EXPERTS)
        hidden = config.integer("moe_intermediate_size", 768)
        modules = "gate_proj", "up_proj", "down_proj"
        return mixture(self, name, modules, count, hidden, config.flag("norm_topk_prob", False))
