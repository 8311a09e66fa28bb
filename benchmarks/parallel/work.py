"""What is measured. A contender is a kind and a count of ranks."""

from typing import NamedTuple


class Training(NamedTuple):
    title: str
    model: str
    batch: int  # on each rank
    contenders: tuple[str, ...] = "one", "apart", "data_parallel", "sharded_optimizer", "ddp"


class Inference(NamedTuple):
    title: str
    model: str
    option: str
    requests: int
    prompt: int
    new: int
    target: str


TRAINING = {
    "resnet": Training("ResNet-50, 8 images a rank", "resnet", 8),
    "gpt": Training("GPT, 8 x 256 tokens a rank", "gpt", 8),
    "gpt-small": Training("GPT, 256 tokens a rank", "gpt", 1),
}
INFERENCE = {
    "prompt": Inference(
        "Llama 1B, prompt of 256", "llama-1b", "tensor_parallel", 1, 256, 1, "1.7x"
    ),
    "decode": Inference("Llama 1B, decoding", "llama-1b", "tensor_parallel", 1, 1, 32, "1.4x"),
    "pipeline": Inference(
        "SmolLM2-360M, 16 requests", "smollm2-360m", "pipeline_parallel", 16, 16, 32, "1.6x"
    ),
}
