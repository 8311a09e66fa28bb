"""Each row's call in PyTorch. `prepare` is `torch.compile`, or does nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .work import GPT, normal, tokens

Call = Callable[[], object]
Prepare = Callable[[Any], Any]


def _tensor(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.from_numpy(normal(*shape, seed=seed))


def resnet_model() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return model.to(memory_format=torch.channels_last)


def _training(loss: Call, optimizer: torch.optim.Optimizer) -> Call:
    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Loss(nn.Module):
    """A function of some modules' parameters, as DistributedDataParallel wants it."""

    def __init__(self, function: Callable[..., Any], *parts: Any) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(x)


def resnet_training(prepare: Prepare, batch: int = 8) -> Call:
    model, images = resnet_model(), _tensor(batch, 224, 224, 3).movedim(-1, 1)
    loss = prepare(_Loss(lambda x: F.cross_entropy(model(x).logits, torch.arange(batch)), model))
    sgd = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    return _training(partial(loss, images), sgd)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (3, GPT["heads"], -1)).permute(2, 0, 3, 1, 4)
        context = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(context.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt_training(prepare: Prepare, batch: int = 8) -> Call:
    width = GPT["width"]
    words, places = (nn.Parameter(_tensor(GPT[n], width) * 0.02) for n in ("vocabulary", "context"))
    body = nn.Sequential(*(_Block(width) for _ in range(GPT["layers"])), nn.LayerNorm(width))

    def loss(ids: torch.Tensor) -> torch.Tensor:
        logits = body(F.embedding(ids[:, :-1], words) + places) @ words.T
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    adam = torch.optim.AdamW([words, places, *body.parameters()], fused=True)
    whole = prepare(_Loss(loss, nn.ParameterList([words, places]), body))
    return _training(partial(whole, torch.from_numpy(tokens()[:batch])), adam)


def resnet_inference(prepare: Prepare) -> Call:
    model, image = prepare(resnet_model().eval()), _tensor(1, 224, 224, 3).movedim(-1, 1)
    return torch.inference_mode()(lambda: model(image))


def resnet_in_onnxruntime() -> Call:
    import io

    import onnxruntime

    model, image, file = resnet_model().eval(), normal(1, 3, 224, 224), io.BytesIO()
    torch.onnx.export(model, torch.from_numpy(image), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return partial(onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"x": image})


def norm(prepare: Prepare, *shape: int) -> Call:
    operands = _tensor(*shape), _tensor(*shape, seed=1), _tensor(shape[1])
    return partial(prepare(lambda x, y, w: F.layer_norm(x + y, w.shape, w, w)), *operands)


def softmax(prepare: Prepare, *shape: int) -> Call:
    return partial(prepare(lambda x: F.softmax(x * 0.125, -1)), _tensor(*shape))


def gelu(prepare: Prepare, *shape: int) -> Call:
    return partial(prepare(lambda x, b: F.gelu(x + b)), _tensor(*shape), _tensor(shape[1]))


def adamw(prepare: Prepare, *shape: int) -> Call:
    parameter = nn.Parameter(_tensor(*shape))
    parameter.grad = _tensor(*shape, seed=1)
    step: Call = prepare(torch.optim.AdamW([parameter]).step)
    return step
