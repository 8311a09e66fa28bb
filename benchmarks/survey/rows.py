"""What the survey times. No size here is one that a kernel or a default was tuned to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..bridges import work as bridges
from ..gemm.suites import INT8, PACKED, PLAIN
from ..home import LARGE, WORDY
from ..rows import Classification, Decoding, Embedding, Ranking, Translation
from .job import OURS, Job
from .models import Command, Inference, Served
from .networks import Compiled, Example
from .operations import Function, Indices, Operation
from .products import Grouped, Product
from .scripts import Script

INTERFACES = "python", "cli", "http", "c", "torch", "jax", "tensorflow"


@dataclass(frozen=True)
class Setting:
    name: str = ""
    threads: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    unable: tuple[str, ...] = ()  # the peers that cannot be held to it


USUAL = Setting()
ONE_THREAD = Setting("one thread", threads=1)
AVX2 = Setting(
    "AVX2 only",
    environment={
        "TILEWRIGHT_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "CT2_FORCE_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO's too
        "OPENBLAS_CORETYPE": "Haswell",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    },
    unable=("llama.cpp", "onnxruntime", "ort", "ort-int8"),
)


@dataclass(frozen=True)
class Row:
    job: Job
    peers: tuple[str, ...]
    interface: str = "python"
    ours: str = OURS
    setting: Setting = USUAL

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.job.title, self.setting.name)))


SMALL = "smollm2-135m"
SAMPLERS = "openvino", "ctranslate2"
DECODERS = (*SAMPLERS, "llama.cpp")
ENCODERS = "onnxruntime", "openvino", "ctranslate2"
LLAMA_SERVERS = "llama.cpp", "llama.cpp-flash"
TORCH = "torch", "inductor"

NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
REPETITION = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1}
PENALTIES = REPETITION | {"presence_penalty": 0.3, "frequency_penalty": 0.2}
BEAMS = {"num_beams": 5}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}  # too long to end an answer early
SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE}}
}


def tokens(sequences: int, prompt: int, new: int) -> Decoding:
    return Decoding(prompt, new - 1, sequences)


def model(*fields: Any, peers: tuple[str, ...] = DECODERS, **named: Any) -> Row:
    return Row(Inference(*fields, **named), peers)


def command(*fields: Any, peers: tuple[str, ...]) -> Row:
    return Row(Command(*fields), peers, "cli")


def served(*fields: Any, **named: Any) -> Row:
    return Row(Served(*fields, **named), LLAMA_SERVERS, "http")


def product(ours: str, peers: tuple[str, ...], *fields: Any, **named: Any) -> Row:
    return Row(Product(*fields, **named), peers, ours=ours)


def in_c(ours: str, form: str, shape: str) -> Row:
    return Row(Product(form, shape), ("openblas", "mkl"), "c", ours)


def operation(name: str, function: Function, *operands: Any, **named: Any) -> Row:
    return Row(Operation(name, function, operands, **named), ("numpy", *TORCH, "jax"))


def along(name: str, axis: int, *shape: int) -> Row:
    return operation(f"{name} on axis {axis}", lambda xp, x: getattr(xp, name)(x, axis=axis), shape)


def viewed(name: str, view: Function, peers: tuple[str, ...]) -> Row:
    """Only some peers keep a NumPy array's strides."""
    job = Operation(name, lambda xp, x: xp.sum(x, axis=0), (MATRIX,), view=view)
    return Row(job, ("numpy", *peers))


def bridged(name: str, rows: int, width: int) -> Iterator[tuple[str, Row]]:
    """One dense layer, through each bridge, beside the framework's own ways to run it."""
    shapes, flops = ((rows, width), (width, width), (width,)), 2 * rows * width**2
    job = Operation("dense layer", lambda xp, x, w, b: xp.gelu(x @ w + b), shapes, flops)
    yield f"backend-{name}", Row(replace(job, name="compiled layer"), TORCH, "torch", "backend")
    yield f"torch-{name}", Row(job, TORCH, "torch", "to_torch")
    yield f"jax-{name}", Row(job, ("jax",), "jax", "to_jax")
    peers = "tensorflow", "tensorflow-xla"
    yield f"tensorflow-{name}", Row(job, peers, "tensorflow", "to_tensorflow")


# fmt: off
GENERATION = {
    "one-token": model("greedy", SMALL, tokens(1, 1, 2)),
    "prompt": model("greedy", SMALL, tokens(1, 333, 2)),
    "decode": model("greedy", SMALL, tokens(1, 19, 41)),
    "batch-3": model("greedy", SMALL, tokens(3, 19, 23)),
    "batch-37": model("greedy", SMALL, tokens(37, 5, 9)),
    "batch-256": model("greedy", SMALL, tokens(256, 1, 2)),
    "penalties": model("penalties", SMALL, tokens(1, 19, 41), options=PENALTIES, peers=("openvino",)),
    "beams": model("5 beams", SMALL, tokens(1, 19, 17), options=BEAMS, peers=SAMPLERS),
    "schema": model("JSON schema", SMALL, tokens(1, 19, 41), options=SCHEMA, peers=("openvino",)),
    "int4": model("greedy", SMALL, tokens(1, 77, 23), "int4", peers=("openvino", "llama.cpp")),
    "lossless": model("greedy", SMALL, tokens(1, 77, 11), "lossless"),
    "prompt-8192": model("greedy", WORDY, tokens(1, 8192, 2), peers=("openvino", "llama.cpp")),
    "words": model("greedy", WORDY, tokens(1, 19, 41)),
    "words-256": model("greedy", WORDY, tokens(256, 1, 2)),
    "words-top-p": model("top-p", WORDY, tokens(1, 19, 23), options=NUCLEUS, peers=("openvino",)),
    "words-repetition": model("repetition penalty", WORDY, tokens(37, 19, 7), options=REPETITION, peers=SAMPLERS),
    "words-beams": model("5 beams", WORDY, tokens(3, 19, 7), options=BEAMS, peers=SAMPLERS),
    "3b-prompt": model("greedy", LARGE, tokens(1, 29, 2), peers=("llama.cpp",)),
    "3b-decode": model("greedy", LARGE, tokens(1, 1, 7), peers=("llama.cpp",)),
    "translate": model("4 beams", "t5-small", Translation(3, 3), peers=("ctranslate2",)),
}
ENCODING = {
    "embed-word": model("embed", "minilm", Embedding(7, 1, tokens=3), peers=ENCODERS),
    "embed-256": model("embed", "minilm", Embedding(256, 256), peers=ENCODERS),
    "embed-long": model("embed", "minilm", Embedding(3, 3, tokens=251), peers=ENCODERS),
    "embed-lossless": model("embed", "minilm", Embedding(37, 37), "lossless", peers=ENCODERS),
    "rerank": model("rerank", "ms-marco", Ranking(37, 37), peers=ENCODERS),
    "rerank-long": model("rerank", "ms-marco", Ranking(3, 3, tokens=487), peers=ENCODERS),
    "classify": model("classify", "ms-marco", Classification(7, 1), peers=ENCODERS),
}
COMMANDS = {
    "cli-start": command("generate", SMALL, tokens(1, 5, 2), peers=DECODERS),
    "cli-generate": command("generate", SMALL, tokens(1, 77, 99), peers=("llama.cpp",)),
    "cli-file": command("generate", SMALL, tokens(13, 11, 11), peers=SAMPLERS),
    "cli-run": Row(Script(), ("numpy", "torch"), "cli"),
    "cli-3b": command("generate", LARGE, tokens(1, 5, 2), peers=("llama.cpp",)),
    "cli-embed": command("embed", "minilm", Embedding(111, 111), peers=ENCODERS),
    "cli-classify": command("classify", "ms-marco", Classification(3, 3), peers=ENCODERS),
}
SERVER = {
    "http-one-token": served("greedy", SMALL, tokens(1, 1, 1)),
    "http-penalties": served("penalties", SMALL, tokens(1, 19, 41), options=PENALTIES),
    "http-schema": served("JSON schema", SMALL, tokens(3, 19, 13), options=SCHEMA),
    "http-words": served("penalties", WORDY, tokens(19, 19, 7), options=PENALTIES),
    "http-256": served("greedy", WORDY, tokens(256, 1, 2)),
    "http-embed-one": served("embed", "minilm", Embedding(7, 1)),
    "http-embed": served("embed", "minilm", Embedding(111, 37)),
    "http-rerank": served("rerank", "ms-marco", Ranking(37, 37)),
}
PRODUCTS = {
    "matmul-tiny": product("tw", PLAIN, "plain", "5x7x3"),
    "matmul-vector": product("tw", PLAIN, "plain", "1x2311x1129:NT"),
    "matmul-deep": product("tw", PLAIN, "plain", "13x11x50021:TN"),
    "matmul-shallow": product("tw", PLAIN, "plain", "2311x1129x3"),
    "matmul-large": product("tw", PLAIN, "plain", "1531x1129x1777"),
    "matmul-float64": product("tw", PLAIN, "float64", "331x257x449:TT", "float64", "float64"),
    "packed-words": product("tw-packed", PACKED, "packed", "3x151936x193"),
    "packed-tall": product("tw-packed", PACKED, "packed", "8192x97x449"),
    "int8-few": product("tw-int8", INT8, "int8", "7x2311x1129", multiplies_in="int8"),
    "int8-large": product("tw-int8", INT8, "int8", "773x1129x1777", multiplies_in="int8"),
    "grouped-few": Row(Grouped(11, 37, 449, 331), PLAIN),
    "grouped-many": Row(Grouped(1531, 7, 449, 331), PLAIN),
    "sparse-csr": product("tw-sparse", ("scipy", "torch-csr"), "CSR", "1531x37x1777", "csr"),
    "sparse-pruned": product("tw-sparse", ("scipy", "torch-csr"), "pruned", "7x2311x1129", "pruned"),
    "c-small": in_c("tw-c", "sgemm", "37x29x43"),
    "c-vector": in_c("tw-c", "sgemm", "1x2311x1129:NT"),
    "c-large": in_c("tw-c", "sgemm", "773x1129x1777:TN"),
    "c-packed": in_c("tw-c-packed", "packed", "7x2311x1129"),
}
MATRIX, NARROW, LOGITS = (1531, 1129), (500_009, 3), (7, 151_936)
OPERATIONS = {
    "add-tiny": operation("add", lambda xp, x, y: x + y, (7,), (7,)),
    "gelu": operation("bias and GELU", lambda xp, x, b: xp.gelu(x + b), MATRIX, MATRIX[1:]),
    "sum-all": operation("sum", lambda xp, x: xp.sum(x), MATRIX),
    "sum-0": along("sum", 0, *MATRIX),
    "sum-1": along("sum", 1, *MATRIX),
    "sum-transposed": viewed("sum of a transposed argument", lambda x: x.T, TORCH),
    "sum-gaps": viewed("sum of an argument with gaps", lambda x: x[:, :997], ()),
    "sum-narrow-0": along("sum", 0, *NARROW),
    "sum-narrow-1": along("sum", 1, *NARROW),
    "max-middle": along("max", 1, 67, 131, 197),
    "var-0": along("var", 0, *MATRIX),
    "argmax-0": along("argmax", 0, *MATRIX),
    "argmax-1": along("argmax", 1, *LOGITS),
    "cumsum-0": along("cumsum", 0, *MATRIX),
    "cumsum-1": along("cumsum", 1, *MATRIX),
    "cumsum-narrow": along("cumsum", 1, *NARROW),
    "prod-1": operation("prod on axis 1", lambda xp, x: xp.prod(1 + x / 64, axis=1), MATRIX),
    "cast": operation("cast to int8", lambda xp, x: xp.astype(x * 8, "int8"), MATRIX),
    "matvec": operation("matrix times vector", lambda xp, x, v: x @ v, (37, 200_003), (200_003,), flops=2 * 37 * 200_003),
    "conv": operation("3x3 convolution to 20 channels", lambda xp, x, w: xp.conv(x, w), (3, 67, 71, 37), (3, 3, 37, 20), flops=2 * 3 * 65 * 69 * 9 * 37 * 20),
    "softmax-0": along("softmax", 0, *MATRIX),
    "softmax-1": along("softmax", 1, *LOGITS),
    "softmax-narrow": along("softmax", 1, *NARROW),
    "top-k": operation("top 40", lambda xp, x: xp.top_k(x, 40)[0], LOGITS),
    "top-300": operation("top 300", lambda xp, x: xp.top_k(x, 300)[0], (97, 1129)),
    "remainder": operation("remainder", lambda xp, x, y: x % y, MATRIX, MATRIX),
    "stack": operation("stack", lambda xp, x, y: xp.stack([x, y]), MATRIX, MATRIX),
    "layer-norm": operation("layer norm", lambda xp, x, w: xp.layer_norm(x, w, w), (8192, 331), (331,)),
    "transpose": operation("transpose", lambda xp, x: x.T, MATRIX),
    "permute": operation("channels last", lambda xp, x: xp.permute_dims(x, (0, 2, 3, 1)), (7, 37, 67, 71)),
    "concat": operation("concat", lambda xp, x, y: xp.concat([x, y], axis=1), MATRIX, (1531, 37)),
    "take-0": operation("take rows", lambda xp, x, i: xp.take(x, i, axis=0), (50_021, 97), Indices((8192,), 50_021), gathers=True),
    "take-1": operation("take columns", lambda xp, x, i: xp.take(x, i, axis=1), MATRIX, Indices((331,), 1129), gathers=True),
    "take-along": operation("take along rows", lambda xp, x, i: xp.take_along_axis(x, i, axis=1), MATRIX, Indices((1531, 331), 1129), gathers=True),
    "scatter": operation("scatter rows", lambda xp, x, i, v: xp.scatter_add(x, i, v), (1531, 97), Indices((8192,), 1531), (8192, 97)),
    "batched": operation("batched product", lambda xp, a, b: a @ b, (773, 11, 13), (773, 13, 7), flops=2 * 773 * 11 * 13 * 7),
    "attention": operation("attention", lambda xp, q, k, v: xp.attention(q, k, v), *[(3, 5, 331, 40)] * 3, flops=4 * 15 * 331**2 * 40),
    "attention-one": operation("attention of one query", lambda xp, q, k, v: xp.attention(q, k, v), (3, 5, 1, 40), *[(3, 5, 3331, 40)] * 2, flops=4 * 15 * 3331 * 40),
}
NETWORKS = {
    "train-gpt": Row(Example("GPT training", "gpt_training", 1), TORCH),
    "train-resnet": Row(Example("ResNet-50 training", "resnet_training", 3), ("torch",)),
    "backend-bert": Row(Compiled(bridges.Row("bert", 3, 37)), TORCH, "torch", "backend"),
    **dict(bridged("small", 3, 37)),
    **dict(bridged("large", 331, 449)),
}
# fmt: on
_USUAL_ROWS = GENERATION | ENCODING | COMMANDS | SERVER | PRODUCTS | OPERATIONS | NETWORKS


def again(suffix: str, setting: Setting, names: str) -> Iterator[tuple[str, Row]]:
    for name in names.split():
        peers = tuple(peer for peer in _USUAL_ROWS[name].peers if peer not in setting.unable)
        yield f"{name}-{suffix}", replace(_USUAL_ROWS[name], peers=peers, setting=setting)


ROWS = (
    _USUAL_ROWS
    | dict(again("one-thread", ONE_THREAD, "decode rerank matmul-large c-large sum-1"))
    | dict(again("avx2", AVX2, "prompt rerank int8-large c-large softmax-1"))
)
