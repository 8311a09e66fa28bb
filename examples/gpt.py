"""Train a small GPT on the bytes of a text, and let it write."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tilewright as tw
from tilewright import nn, optim


class Block(nn.Module):
    def __init__(self, width, heads):
        self.attention = nn.Sequential(
            nn.LayerNorm(width), nn.SelfAttention(width, heads, causal=True)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), tw.gelu, nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers):
        self.tokens = nn.Embedding(vocabulary, width, std=0.02)
        self.positions = nn.Embedding(context, width, std=0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(tw.arange(ids.shape[1]))
        return self.norm(self.blocks(x)) @ self.tokens.weight.T


def loss(model, ids):
    return tw.cross_entropy(model(ids[:, :-1]), ids[:, 1:])


def main():
    from plotting import follow, options

    parser = options(__doc__, steps=600)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    args, context, random = parser.parse_args(), 64, np.random.default_rng(0)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    data = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(data, context + 1)

    model = GPT(256, context, width=128, heads=4, layers=4)
    adam = optim.AdamW(optim.cosine(3e-3, args.steps, warmup=args.steps // 10))
    trainer = optim.Trainer(loss, model, adam, max_norm=1.0, device=args.device)
    batches = (windows[random.integers(len(windows), size=16)] for _ in range(args.steps))
    follow(trainer.run(batches), args.plot)

    model, written = trainer.parameters, list(data[:8])
    for _ in range(300):
        logits = model(np.int32([written[-context:]]))[0, -1]
        written.append(np.argmax(logits / 0.7 + random.gumbel(size=256)))
    print(bytes(written).decode(errors="replace"))


if __name__ == "__main__":
    main()
