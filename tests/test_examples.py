"""The training examples, for a few steps each."""

import runpy
from pathlib import Path

import numpy as np
import torch
from support import normal
from transformers import ResNetForImageClassification

import tilewright as tw

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_resnet_50_gives_the_logits_of_transformers():
    model = runpy.run_path(str(EXAMPLES / "resnet.py"))["pretrained"]()
    image = normal(1, 224, 224, 3)
    with torch.no_grad():
        theirs = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        expected = theirs(torch.tensor(image).movedim(-1, 1)).logits
    np.testing.assert_allclose(model(image), expected, atol=1e-4)


def test_the_digits_are_learnt_and_the_loss_is_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", ["", "--steps", "150", "--plot", str(tmp_path / "loss.png")])
    runpy.run_path(str(EXAMPLES / "digits.py"))
    assert float(capsys.readouterr().out.splitlines()[-1].partition("%")[0]) > 95
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpt_learns_a_sequence():
    gpt, ids = runpy.run_path(str(EXAMPLES / "gpt.py")), np.int32([[0, 1, 0, 2, 0, 3, 0, 4]])
    trainer = tw.optim.Trainer(gpt["loss"], gpt["GPT"](5, 7, 16, 2, 1), tw.optim.AdamW(0.02))
    assert list(trainer.run([ids] * 100))[-1] < 0.05
    assert trainer.parameters(ids[:, :-1]).argmax(-1).tolist() == ids[:, 1:].tolist()
