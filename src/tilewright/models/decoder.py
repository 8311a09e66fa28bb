"""The loop that all decoder-only transformers share. A family fills in the steps around it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.lang import Tensor
from tilewright.models.base import Decoder
from tilewright.models.batch import Batch
from tilewright.models.config import Config
from tilewright.models.weights import OutputMatrix, Table

Heads = tuple[Tensor, Tensor, Tensor]
"""Queries, keys and values, each [rows, heads, head size]."""


class Parameters(NamedTuple):
    embedding: Any
    blocks: list[Any]
    norm: Any
    output: Any


class Stack(Decoder):
    """An embedding, blocks built around causal attention, a norm, and the output matrix."""

    architectures: Sequence[str]  # the classes of transformers that it stands for
    defaults = Config({})  # for settings that config.json leaves out

    width: int
    windows: list[int | None]  # how many positions each layer sees; None for all
    scale: float | None = None  # on attention's scores, if not 1 / sqrt(head size)

    def __init__(self, config: Config) -> None:
        config.require("architectures", *([name] for name in self.architectures))
        config.require("is_causal", True)
        config.require("per_layer_config", {})
        # A null replaces its default: no `sliding_window` is 4,096 in a Mistral, and null is none.
        self.config = Config(self.defaults.values | config.values)
        self.first_token = self.config.get("bos_token_id")

    @abstractmethod
    def embed(self, w: Any, batch: Batch[Tensor]) -> Tensor:
        """The first block's input, in float32."""

    @abstractmethod
    def before_attention(self, x: Tensor, w: Any, layer: int, positions: Tensor) -> Heads:
        """From a block's input to what attention reads."""

    @abstractmethod
    def after_attention(self, x: Tensor, context: Tensor, w: Any) -> Tensor:
        """The rest of the block. `context` has its heads side by side."""

    @abstractmethod
    def norm(self, x: Tensor, w: Any) -> Tensor:
        """The family's kind of norm."""

    def forward(self, w: Parameters, batch: Any, cache: Any) -> tuple[Tensor, Any]:
        """Training passes whole `Texts`, and no cache."""
        x = self.embed(w.embedding, batch)
        for layer, block in enumerate(w.blocks):
            q, k, v = self.before_attention(x, block, layer, batch.positions)
            options: Any = {"scale": self.scale, "window": self.windows[layer]}
            if cache is None:
                context = self.dropout.attention(
                    q, k, v, batch, self.attention_dropout, causal=True, **options
                )
            else:
                context, cache = tw.paged_attention(q, k, v, cache, layer, *batch.place, **options)
            context = tw.reshape(context, (-1, self.heads * self.head_size))
            if layer == self.layers - 1:
                # The other rows were only needed for their keys and values.
                x, context = x[batch.outputs], context[batch.outputs]
            x = self.after_attention(x, context, block)
        return self.norm(x, w.norm) @ w.output, cache

    def split_heads(self, qkv: Tensor) -> Heads:
        heads = tw.reshape(qkv, (-1, self.heads + 2 * self.kv_heads, self.head_size))
        return (
            heads[:, : self.heads],
            heads[:, self.heads : -self.kv_heads],
            heads[:, -self.kv_heads :],
        )

    def token_weights(self, embedding: str, output: str) -> tuple[Table, OutputMatrix]:
        """The embedding and the output matrix. If they are tied, a checkpoint may hold either."""
        tied = self.config.flag("tie_word_embeddings", False)
        return (
            Table({embedding: self.vocabulary}, (self.width,), output if tied else None),
            OutputMatrix({output: self.vocabulary}, (self.width,), embedding if tied else None),
        )
