"""T5 (Raffel and others, 2019), and version 1.1 with its gated MLP, which Flan-T5 is."""

from typing import Any, NamedTuple

from tilewright import lang as tw
from tilewright.errors import ModelError
from tilewright.lang import Tensor
from tilewright.models.activations import ACTIVATIONS, activation
from tilewright.models.base import EncoderDecoder, layer_count
from tilewright.models.batch import Batch, Cross
from tilewright.models.config import Config
from tilewright.models.relative import distance_buckets, relative_bias
from tilewright.models.weights import Linear, OutputMatrix, Table, Vector, linear

CONTEXT = 8192  # relative positions set no limit; this is 16 times what T5 was trained on
COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


class Attention(NamedTuple):
    norm: Any
    qkv: Linear  # in cross-attention, only the queries
    out: Linear


class Mlp(NamedTuple):
    norm: Any
    gate: Linear
    up: Linear | None
    down: Linear


class Stack(NamedTuple):
    distances: Any
    blocks: list[tuple[Attention, Mlp]]
    norm: Any


class Parameters(NamedTuple):
    embedding: Any
    encoder: Stack
    decoder: Stack
    cross: list[Attention]
    cross_kv: list[Linear]
    output: Any


class T5(EncoderDecoder):
    def __init__(self, config: Config) -> None:
        config.require("architectures", ["T5ForConditionalGeneration"], ["T5WithLMHeadModel"])
        forms = [*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)]
        config.require("feed_forward_proj", *forms)
        self.vocabulary, self.context = config.integer("vocab_size"), CONTEXT
        self.width, self.hidden = config.integer("d_model"), config.integer("d_ff")
        self.heads = self.kv_heads = config.integer("num_heads")
        self.head_size = config.integer("d_kv")
        self.encoder_layers = layer_count(config, "num_layers")
        has_own_depth = config.get("num_decoder_layers") is not None
        self.layers = layer_count(config, "num_decoder_layers" if has_own_depth else "num_layers")
        self.eps = config.number("layer_norm_epsilon", 1e-6)
        self.start_token = int(config.number("decoder_start_token_id", 0))

        form = config.text("feed_forward_proj", "relu")
        implied = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
        self.activation = activation(config, "dense_act_fn", implied)
        self.is_gated = form.startswith("gated-")
        self.is_tied = config.flag("tie_word_embeddings", True)
        self.scales_output = config.flag("scale_decoder_outputs", self.is_tied)

        self.bucket_count = config.integer("relative_attention_num_buckets", 32)
        reach = config.integer("relative_attention_max_distance", 128)
        if not 2 <= self.bucket_count // 2 < reach <= CONTEXT:
            raise ModelError(
                f"config.json has {self.bucket_count} buckets for distances to {reach}"
            )
        self.encoder_buckets = distance_buckets(self.bucket_count, reach, both_ways=True)
        self.decoder_buckets = distance_buckets(self.bucket_count, reach, both_ways=False)

    def rename(self, name: str) -> str | None:
        if name in COPIES:
            return "shared.weight"
        return None if "EncDecAttention.relative_attention_bias" in name else name

    def parameters(self) -> Parameters:
        cross = [f"decoder.block.{layer}.layer.1" for layer in range(self.layers)]
        shared = "shared.weight" if self.is_tied else None
        return Parameters(
            Table(
                {"shared.weight": self.vocabulary},
                (self.width,),
                "lm_head.weight" if shared else None,
            ),
            self._stack("encoder", self.encoder_layers, mlp_at=1),
            self._stack("decoder", self.layers, mlp_at=2),
            [self._attention(at, "EncDecAttention", "q") for at in cross],
            [self._projection(f"{at}.EncDecAttention", "kv") for at in cross],
            OutputMatrix({"lm_head.weight": self.vocabulary}, (self.width,), shared),
        )

    def _stack(self, name: str, layers: int, mlp_at: int) -> Stack:
        table = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        blocks = [
            (self._attention(f"{at}.0", "SelfAttention", "qkv"), self._mlp(f"{at}.{mlp_at}"))
            for at in (f"{name}.block.{layer}.layer" for layer in range(layers))
        ]
        norm = Vector({f"{name}.final_layer_norm.weight": self.width})
        return Stack(Table({table: self.bucket_count}, (self.kv_heads,)), blocks, norm)

    def _projection(self, at: str, letters: str) -> Linear:
        inner = self.kv_heads * self.head_size
        return linear({f"{at}.{letter}": inner for letter in letters}, self.width, False)

    def _attention(self, at: str, module: str, letters: str) -> Attention:
        return Attention(
            Vector({f"{at}.layer_norm.weight": self.width}),
            self._projection(f"{at}.{module}", letters),
            linear({f"{at}.{module}.o": self.width}, self.kv_heads * self.head_size, False),
        )

    def _mlp(self, at: str) -> Mlp:
        def widening(name: str) -> Linear:
            return linear({f"{at}.DenseReluDense.{name}": self.hidden}, self.width, False)

        return Mlp(
            Vector({f"{at}.layer_norm.weight": self.width}),
            widening("wi_0" if self.is_gated else "wi"),
            widening("wi_1") if self.is_gated else None,
            linear({f"{at}.DenseReluDense.wo": self.width}, self.hidden, False),
        )

    def encode(self, w: Parameters, batch: Batch[Tensor], starts: Tensor, cache: Tensor) -> Tensor:
        x = tw.astype(tw.take(w.embedding, batch.tokens), "float32")
        bias = relative_bias(w.encoder.distances, self.encoder_buckets)
        for attention, mlp in w.encoder.blocks:
            q, k, v = self._heads(attention.qkv(self._norm(x, attention.norm)))
            context = tw.packed_attention(q, k, v, starts, scale=1, bias=bias)
            x = self._feed_forward(x + self._merge(attention, context), mlp)

        x = self._norm(x, w.encoder.norm)
        for layer, projection in enumerate(w.cross_kv):
            k, v = self._heads(projection(x))
            cache = tw.write_cache(k, v, cache, layer, *batch.place)
        return cache

    def forward(
        self, w: Parameters, batch: Batch[Tensor], cross: Cross[Tensor], cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = tw.astype(tw.take(w.embedding, batch.tokens), "float32")
        bias = relative_bias(w.decoder.distances, self.decoder_buckets)
        source = cross.lasts, cross.sources, cross.page_table
        for layer, ((own, mlp), other) in enumerate(zip(w.decoder.blocks, w.cross, strict=True)):
            q, k, v = self._heads(own.qkv(self._norm(x, own.norm)))
            context, cache = tw.paged_attention(
                q, k, v, cache, layer, *batch.place, scale=1, bias=bias
            )
            x = x + self._merge(own, context)
            (q,) = self._heads(other.qkv(self._norm(x, other.norm)))
            x = x + self._merge(other, tw.cached_attention(q, cache, layer, *source, scale=1))
            x = self._feed_forward(x, mlp)

        x = self._norm(x[batch.outputs], w.decoder.norm)
        return (x * self.width**-0.5 if self.scales_output else x) @ w.output, cache

    def _norm(self, x: Tensor, weight: Any) -> Tensor:
        return tw.rms_norm(x, weight, self.eps)

    def _heads(self, x: Tensor) -> list[Tensor]:
        count = x.shape[1] // (self.kv_heads * self.head_size)
        parts = tw.reshape(x, (-1, count, self.kv_heads, self.head_size))
        return [parts[:, index] for index in range(count)]

    def _merge(self, attention: Attention, context: Tensor) -> Tensor:
        return attention.out(tw.reshape(context, (-1, self.kv_heads * self.head_size)))

    def _feed_forward(self, x: Tensor, mlp: Mlp) -> Tensor:
        h = self._norm(x, mlp.norm)
        gate = mlp.gate(h) | self.activation
        return x + mlp.down(gate if mlp.up is None else gate * mlp.up(h))
