"""Fine-tune a checkpoint on paragraphs of text, and save it for Tilewright and transformers."""

import random
from pathlib import Path
from pydoc_data.topics import topics

from plotting import follow, options

import tilewright as tw

parser = options(__doc__, steps=60)
parser.add_argument("out", type=Path, help="a new folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="default: Python's language reference")
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} exists")
text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
paragraphs = [each[:600] for each in text.split("\n\n") if len(each.split()) > 8]

model = tw.load_trainable(args.model)
adam = tw.optim.AdamW(tw.optim.linear(1e-4, args.steps, warmup=args.steps // 10))
trainer = tw.optim.Trainer(model.loss, model.parameters, adam, max_norm=1.0, device=args.device)
random.seed(0)
batches = (model.batch(random.choices(paragraphs, k=4)) for _ in range(args.steps))
follow(trainer.run(batches), args.plot)

model.save(trainer.parameters, args.out)
print(tw.load(args.out).generate("A generator is", max_new_tokens=40, temperature=0).text)
