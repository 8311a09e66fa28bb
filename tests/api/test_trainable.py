"""Fine-tuning against transformers, which must then open the result."""

import numpy as np
import pytest
import torch
import transformers
from berts import save_encoder
from llamas import TINY, reference, reference_logits, save_model

import tilewright as tw

TEXTS = [[5, 9, 2, 7, 7, 1, 30], [8, 3], [4, 100, 6, 11]]
ONE_LAYER = TINY | {"num_hidden_layers": 1}
DECODERS = {
    "mistral": ONE_LAYER | {"sliding_window": 3, "tie_word_embeddings": True, "head_dim": 12},
    "gpt2": {"n_embd": 24, "n_layer": 1, "n_head": 2, "vocab_size": 211},
    "mixtral": ONE_LAYER | {"num_local_experts": 3, "intermediate_size": 20},
}


def train(folder, theirs, their_loss, labels=None):
    model, sgd = tw.load_trainable(folder), torch.optim.SGD(theirs.parameters(), 0.05)
    trainer = tw.optim.Trainer(model.loss, model.parameters, tw.optim.SGD(0.05))
    for _ in range(3):
        (expected := their_loss()).backward()
        sgd.step()
        sgd.zero_grad()
        assert trainer.step(model.batch(TEXTS, labels)) == pytest.approx(expected.item(), rel=1e-4)
    model.save(trainer.parameters, folder / "tuned")
    return folder / "tuned"


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder(tmp_path, family):
    theirs = reference(save_model(tmp_path, family, torch.bfloat16, **DECODERS[family]))

    def loss():
        each = [theirs(ids := torch.tensor([t]), labels=ids).loss * (len(t) - 1) for t in TEXTS]
        return sum(each) / sum(len(text) - 1 for text in TEXTS)

    tuned, expected = train(tmp_path, theirs, loss), reference_logits(theirs, TEXTS[0])
    opened = transformers.AutoModelForCausalLM.from_pretrained(
        tuned, experts_implementation="eager"
    )
    np.testing.assert_allclose(reference_logits(opened, TEXTS[0]), expected, atol=1e-4)
    np.testing.assert_allclose(tw.load(tuned).logits(TEXTS[0]), expected, atol=1e-4)


def test_a_classifier(tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    theirs, labels = load(save_encoder(tmp_path, labels=3, num_hidden_layers=1)), [2, 0, 1]

    def loss(model=theirs):
        pairs = zip(TEXTS, labels, strict=True)
        return sum(model(torch.tensor([t]), labels=torch.tensor([n])).loss for t, n in pairs) / 3

    tuned = train(tmp_path, theirs, loss, labels)
    assert loss(load(tuned)).item() == pytest.approx(loss().item(), rel=1e-4)
    model = tw.load_trainable(tuned)
    assert model.forward(model.parameters, model.batch(["one", "two words"])).shape == (2, 3)
    for texts, message in (
        ([[1, 9999]], "text 0: ids are"),
        (["a " * 999], "split it"),
        ("a", "list"),
    ):
        with pytest.raises(tw.InputError, match=message):
            model.batch(texts)
