"""What is measured."""

from typing import NamedTuple


class Model(NamedTuple):
    title: str
    kind: str  # transformers' class
    checkpoint: str


class Row(NamedTuple):
    model: str
    batch: int
    length: int  # in tokens, or an image's side
    trains: bool = False
    engines: tuple[str, ...] = "tilewright", "eager", "inductor"

    @property
    def title(self) -> str:
        size = f"{self.length}²" if self.model == "resnet" else f"{self.length} tokens"
        return f"{MODELS[self.model].title}, {self.batch} x {size}{', training' * self.trains}"


MODELS = {
    "bert": Model(
        "BERT-base", "AutoModelForSequenceClassification", "google-bert/bert-base-uncased"
    ),
    "gpt2": Model("GPT-2", "AutoModelForCausalLM", "openai-community/gpt2"),
    "llama": Model("SmolLM2-135M", "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "resnet": Model("ResNet-50", "AutoModelForImageClassification", "microsoft/resnet-50"),
}
STEPS = {  # of docs/migrating.md
    "eager": "PyTorch in eager mode",
    "one-function": "1. its MLPs replaced",
    "tilewright": "2. `torch.compile`",
    "frozen": "2. frozen",
    "frozen-int8": "2. frozen in int8",
    "native": "3. `tw.load`",
    "native-int8": "3. `tw.load` in int8",
}
_ALL = "tilewright", "eager", "inductor", "frozen"
ROWS = {
    **{name: Row(name, 1, 224 if name == "resnet" else 128, engines=_ALL) for name in MODELS},
    "migrating": Row("gpt2", 1, 100, engines=tuple(STEPS)),
    "bert-short": Row("bert", 1, 12, engines=_ALL),
    "llama-long": Row("llama", 3, 333, engines=_ALL),
    "bert-training": Row("bert", 4, 128, trains=True),
    "resnet-training": Row("resnet", 4, 224, trains=True),
}
FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
