"""Train a convolutional net on scikit-learn's handwritten digits."""

import numpy as np
from plotting import follow, options
from sklearn.datasets import load_digits

import tilewright as tw
from tilewright import nn, optim


def layer(inputs, outputs):
    return nn.Sequential(nn.Conv(inputs, outputs, 3, padding=1), nn.BatchNorm(outputs), tw.relu)


def loss(model, images, labels):
    return tw.cross_entropy(model(images), labels)


args = options(__doc__, steps=500).parse_args()
digits, random = load_digits(), np.random.default_rng(0)
images, labels = np.float32(digits.images[..., None] / 16), digits.target
held_out, training = np.split(random.permutation(len(labels)), [360])

model = nn.Sequential(
    layer(1, 32),
    layer(32, 32),
    lambda x: tw.max_pool(x, 2),
    layer(32, 64),
    lambda x: tw.mean(x, (1, 2)),
    nn.Dropout(0.1),
    nn.Linear(64, 10),
)
sgd = optim.SGD(optim.cosine(0.1, args.steps), momentum=0.9)
trainer = optim.Trainer(loss, model, sgd, device=args.device)
picks = (random.choice(training, 64) for _ in range(args.steps))
follow(trainer.run((images[pick], labels[pick]) for pick in picks), args.plot)

guesses = tw.argmax(trainer.parameters(images[held_out]), -1)
print(f"{np.mean(guesses == labels[held_out]):.1%} of the held-out digits are right")
