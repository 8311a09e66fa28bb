"""Train a small GPT on several ranks, and go on after any of them is lost.

torchrun --nnodes 1:4 --nproc-per-node 2 --max-restarts 9 --rdzv-backend c10d \
    --rdzv-endpoint HOST examples/elastic.py windows.npy state.safetensors
"""

import argparse
from pathlib import Path

from gpt import GPT, loss

from tilewright import distributed, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a .npy file with a row of 65 bytes for each sample")
parser.add_argument("state", type=Path, help="on a mount that all ranks share")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--layers", type=int, default=4)
args = parser.parse_args()

model = GPT(256, context=64, width=128, heads=4, layers=args.layers)
trainer = optim.Trainer(loss, model, optim.AdamW(1e-3), sharding_strategy="sharded_optimizer")
if args.state.exists():
    trainer.load(args.state)

shares = distributed.batches(args.data, size=16, start=trainer.batches, stop=args.steps)
for value in trainer.run(shares):
    if distributed.rank() == 0:
        print(f"step {trainer.batches} on {distributed.world_size()}: {value:.6f}", flush=True)
    if trainer.batches % args.save_every == 0 or trainer.batches == args.steps:
        trainer.save(args.state)
