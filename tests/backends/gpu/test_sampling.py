"""The device's choice of a token against the engine's own."""

import numpy as np
import pytest
from support import normal

from tilewright.backends.gpu import sampling as kernel
from tilewright.backends.gpu.device import download
from tilewright.engine import rules
from tilewright.engine.sampling import Sampling, choose, draw

pytestmark = pytest.mark.gpu
RULES = {
    "logit_bias": {5: 9.0, 7: -np.inf},
    "repetition_penalty": 1.7,
    "presence_penalty": 0.5,
    "frequency_penalty": 2.0,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 9,
    "end_tokens": [11],
}


def picks(gpu, logits, draws):
    sampler, out = kernel.Sampler(gpu, logits.shape[1]), gpu.empty((len(logits),), "int32")
    with gpu.active():
        sampler.load(draws)
        sampler.launch(gpu.upload(logits), out).run()
    return download(out).tolist()


@pytest.mark.parametrize(
    ("vocabulary", "settings"),
    [
        (5000, {}),
        (5000, {"temperature": 0.8}),
        (5000, {"temperature": 2.0, "top_k": 20, "top_p": 0.9}),
        (300, {"temperature": 1.0, "top_p": 0.7}),
        (300, {"temperature": 1e6, "top_k": 3}),
        (300, {"temperature": 1.5, "min_p": 0.1, "top_k": 400}),
        (300, {"temperature": 1.0, "top_p": 1e-9, "min_p": 1.0}),
        (20, RULES),
        (20, RULES | {"temperature": 1.0}),
    ],
)
def test_the_same_tokens_as_on_the_host(gpu, vocabulary, settings):
    logits, sampling = normal(4, vocabulary) * 3, Sampling(**settings)
    logits[1], logits[2, ::2] = np.round(logits[1] / 4), -np.inf  # many ties, and many bans
    history = rules.History(sampling, [1, 2, 3, 5])
    for token in (5, 4, 5, 9, 5):
        history.push(token)
    draws, expected = [], []
    for row, scores in enumerate(logits.copy()):
        rules.adjust(scores, history)
        rules.ban(scores, history)
        expected.append(choose(scores, row, sampling, seed=3))
        draws.append(draw(row, sampling, 3, rules.changes(history)))
    assert picks(gpu, logits, draws) == expected


def test_rows_that_the_host_must_see(gpu, monkeypatch):
    logits, plain = normal(6, 50), draw(0, Sampling(), 0, [])
    logits[1, 3], logits[2, 9], logits[3] = np.nan, np.inf, -np.inf
    monkeypatch.setattr(kernel, "MOST_EDITS", 4)
    crowded = plain._replace(changes=[rules.Change(range(5), 1.0)])
    tokens = picks(gpu, logits, [None, plain, plain, plain, crowded, plain])
    assert tokens == [kernel.NO_TOKEN] * 5 + [logits[5].argmax()]
