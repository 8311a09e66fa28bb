"""ResNet-50 (He and others, 2016): load microsoft/resnet-50, and teach it new classes."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tilewright as tw
from tilewright import nn, optim


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1):
        self.conv = nn.Conv(inputs, outputs, size, bias=False, stride=stride, padding=size // 2)
        self.norm = nn.BatchNorm(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        self.narrow = ConvNorm(inputs, width, 1)
        self.mix = ConvNorm(width, width, 3, stride)
        self.widen = ConvNorm(width, 4 * width, 1)
        self.shortcut = ConvNorm(inputs, 4 * width, 1, stride) if inputs != 4 * width else None

    def forward(self, x):
        y = x | self.narrow | tw.relu | self.mix | tw.relu | self.widen
        return y + (self.shortcut(x) if self.shortcut else x) | tw.relu


class ResNet50(nn.Module):
    def __init__(self, classes=1000):
        self.stem, self.stages, inputs = ConvNorm(3, 64, 7, stride=2), [], 64
        for width, depth, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
            rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(Bottleneck(inputs, width, stride), *rest))
            inputs = 4 * width
        self.head = nn.Linear(inputs, classes)

    def forward(self, images):
        x = tw.max_pool(self.stem(images) | tw.relu, 3, stride=2, padding=1)
        for stage in self.stages:
            x = stage(x)
        return self.head(tw.mean(x, (1, 2)))


def pretrained():
    model = ResNet50()
    stored = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    units = {"embedder.embedder": model.stem}
    for number, stage in enumerate(model.stages):
        for place, block in enumerate(stage.layers):
            parts = block.narrow, block.mix, block.widen, block.shortcut
            for name, unit in zip(
                ("layer.0", "layer.1", "layer.2", "shortcut"), parts, strict=True
            ):
                units |= {f"encoder.stages.{number}.layers.{place}.{name}": unit} if unit else {}
    for name, unit in units.items():
        unit.conv.weight[...] = stored[f"resnet.{name}.convolution.weight"].transpose(2, 3, 1, 0)
        for own in ("weight", "bias", "running_mean", "running_var"):
            getattr(unit.norm, own)[...] = stored[f"resnet.{name}.normalization.{own}"]
    model.head.weight[...] = stored["classifier.1.weight"].T
    model.head.bias[...] = stored["classifier.1.bias"]
    return model


def loss(model, images, labels):
    return tw.cross_entropy(model(images), labels)


def main():
    from plotting import follow, options
    from sklearn.datasets import load_digits

    args = options(__doc__, steps=100).parse_args()
    digits = load_digits()
    random = np.random.default_rng(0)
    images = np.float32(digits.images / 8 - 1).repeat(12, 1).repeat(12, 2)[..., None].repeat(3, -1)
    model = pretrained()
    model.head = nn.Linear(2048, 10)
    trainer = optim.Trainer(
        loss, model, optim.AdamW(optim.cosine(1e-3, args.steps)), device=args.device
    )
    picks = (random.integers(len(images), size=8) for _ in range(args.steps))
    follow(trainer.run((images[pick], digits.target[pick]) for pick in picks), args.plot)


if __name__ == "__main__":
    main()
