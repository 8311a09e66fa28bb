"""Training against PyTorch's, and its state on disk."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import normal

import tilewright as tw
from tilewright import nn, optim
from tilewright.train import step


def network():
    nn.seed(0)
    unit = nn.Conv(2, 8, 3, bias=False, padding=1), nn.BatchNorm(8), tw.relu
    return nn.Sequential(*unit, lambda x: tw.mean(x, (1, 2)), nn.Linear(8, 3))


def twin(model):
    conv, _, _, _, linear = model.layers
    layers = (
        torch.nn.Conv2d(2, 8, 3, padding=1, bias=False),
        torch.nn.BatchNorm2d(8),
        torch.nn.ReLU(),
    )
    pool = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    theirs = torch.nn.Sequential(*layers, *pool, torch.nn.Linear(8, 3)).double()
    theirs[0].weight.data = torch.tensor(conv.weight).permute(3, 2, 0, 1).double().contiguous()
    theirs[-1].weight.data = torch.tensor(linear.weight.T).double()
    theirs[-1].bias.data = torch.tensor(linear.bias).double()
    return theirs


def loss(model, x, labels):
    return tw.cross_entropy(model(x), labels)


def batches(count, varies=False):
    for number in range(count):
        rows = 6 + number % 3 * varies
        labels = np.arange(rows) % 3
        yield normal(rows, 4, 4, 2, seed=number) + np.float32(labels)[:, None, None, None], labels


def their_losses(model, optimizer, data, max_norm=None, accumulate=1, rate=None):
    for number, (x, labels) in enumerate(data):
        value = F.cross_entropy(
            model(torch.tensor(x).double().movedim(-1, 1)), torch.tensor(labels)
        )
        (value / accumulate).backward()
        if (number + 1) % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or np.inf)
            for group in optimizer.param_groups if rate else ():
                group["lr"] = rate(number // accumulate)
            optimizer.step()
            optimizer.zero_grad()
        yield value.item()


def test_a_module_is_copied_after_its_activation_has_run_alone():
    tw.relu(np.ones(3, "f"))
    assert copy.deepcopy(nn.Sequential(tw.relu)).layers[0] is tw.relu


@pytest.mark.parametrize("nesterov", [False, True])
def test_twenty_steps_of_sgd_on_batches_of_changing_size(nesterov):
    model, options = network(), {"momentum": 0.9, "weight_decay": 0.1, "nesterov": nesterov}
    before, theirs = copy.deepcopy(model), twin(model)
    trainer = optim.Trainer(loss, model, optim.SGD(0.1, **options))
    expected = their_losses(
        theirs, torch.optim.SGD(theirs.parameters(), 0.1, **options), batches(20, True)
    )
    np.testing.assert_allclose(list(trainer.run(batches(20, True))), list(expected), rtol=1e-4)
    assert len(trainer._compiled._programs) == 2
    x, _ = next(batches(1))
    logits = theirs.eval()(torch.tensor(x).double().movedim(-1, 1)).detach()
    np.testing.assert_allclose(trainer.parameters(x), logits, atol=1e-4)
    np.testing.assert_array_equal(model.layers[0].weight, before.layers[0].weight)


def test_adamw_with_clipping_a_schedule_accumulation_and_frozen_parameters(device):
    model, count = network(), 20 if device == "cpu" else 4
    theirs = twin(model)
    theirs[-1].bias.requires_grad = False
    adam = optim.AdamW(optim.cosine(0.05, 10, warmup=2), weight_decay=0.5, no_decay="layers.1.*")
    options = {"max_norm": 0.3, "accumulate": 2}
    trainer = optim.Trainer(loss, model, adam, frozen="*4.bias", device=device, **options)
    groups = [
        {"params": [theirs[0].weight, theirs[-1].weight], "weight_decay": 0.5},
        {"params": theirs[1].parameters(), "weight_decay": 0},
    ]

    def rate(n):
        return 0.05 * ((n + 1) / 2 if n < 2 else (1 + np.cos(np.pi * (n - 2) / 8)) / 2)

    expected = their_losses(theirs, torch.optim.AdamW(groups), batches(count), rate=rate, **options)
    np.testing.assert_allclose(list(trainer.run(batches(count))), list(expected), rtol=1e-4)
    assert (trainer.batches, trainer.updates) == (count, count // 2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_stays_near_float32(precision):
    exact, rounded = (
        np.array(
            list(optim.Trainer(loss, network(), optim.SGD(0.1), precision=each).run(batches(20)))
        )
        for each in (None, precision)
    )
    assert 1e-6 < abs(rounded - exact).max() < {"bfloat16": 1e-2, "float16": 1e-3}[precision]


def squares(w, x):
    return tw.sum((x @ w["w"]) ** 2)


def test_steps_that_overflow_float16_are_skipped_and_the_scale_adapts(device, monkeypatch):
    monkeypatch.setattr(step, "GROWTH_INTERVAL", 2)
    w, x = np.ones((2, 2), "f"), np.full((1, 2), 1.0, "f")
    trainer = optim.Trainer(squares, {"w": w}, optim.SGD(0.01), precision="float16", device=device)
    # The product's gradient is 4, and float16 holds 4 times the scale from 2^13 down.
    assert [trainer.step(x) for _ in range(3)] == [8] * 3 and trainer.updates == 0
    np.testing.assert_array_equal(trainer.parameters["w"], w)
    trainer.step(x)
    np.testing.assert_allclose(trainer.parameters["w"], 0.96)
    trainer.step(x)
    assert (trainer.updates, float(trainer._state["scale"])) == (2, 2**14)


def test_one_array_in_two_places_stays_one_parameter():
    w = np.ones(2, "f")
    trainer = optim.Trainer(lambda p: tw.sum(p[0] + 2 * p[1]), [w, w], optim.SGD(0.1))
    trainer.step()
    np.testing.assert_allclose(trainer.parameters, 0.7)


def test_a_bad_label_changes_nothing(device):
    trainer = optim.Trainer(loss, network(), optim.SGD(0.1), device=device)
    x, labels = next(batches(1))
    with pytest.raises(IndexError):
        trainer.step(x, labels + 1)
    after, before = trainer.parameters.layers, network().layers
    assert trainer.batches == 0 and not after[1].running_mean.any()
    np.testing.assert_array_equal(after[-1].bias, before[-1].bias)


def noisy_trainer(seed=0, **options):
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))
    model.layers[0].weight[...] = model.layers[0].bias[...] = 0.25
    options = {"accumulate": 2, "precision": "float16", "seed": seed} | options
    return optim.Trainer(lambda m, x: tw.mean(m(x) ** 2) / 64, model, optim.AdamW(0.1), **options)


ROWS = np.arange(8, dtype="f").reshape(4, 2) / 8


def test_training_resumes_to_the_same_losses_from_any_batch(tmp_path):
    first, second = noisy_trainer(7), noisy_trainer()
    for _ in range(3):
        first.step(ROWS)
        first.save(tmp_path / "state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    second.load(tmp_path / "state")
    losses = list(first.run([ROWS] * 5))
    assert list(second.run([ROWS] * 5)) == losses and len(set(losses)) == 5
    # The same three batches, saved in format version 1. That file must never be rewritten.
    second.load(Path(__file__).with_name("version_1.safetensors"))
    np.testing.assert_allclose(list(second.run([ROWS] * 5)), losses, rtol=1e-3)


def test_files_that_do_not_fit_are_refused_and_nothing_is_lost(tmp_path, monkeypatch):
    trainer, path = noisy_trainer(), tmp_path / "state"
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(tw.InputError, match="exists and is no training state"):
        trainer.save(tmp_path / "notes")
    trainer.save(path)
    content = path.read_bytes()
    with pytest.raises(tw.InputError, match=r"other settings: sum\.layers\.0\.bias"):
        noisy_trainer(accumulate=1).load(path)
    with pytest.raises(tw.InputError, match="saved with accumulate=2"):
        noisy_trainer(accumulate=4).load(path)
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        noisy_trainer(3).save(path)
    assert path.read_bytes() == content and len(list(tmp_path.iterdir())) == 2
    for damaged, message in (content[:-4], "damaged"), (content.replace(b'"1"', b'"2"'), "upgrade"):
        path.write_bytes(damaged)
        with pytest.raises(tw.InputError, match=message):
            trainer.load(path)


def test_settings_are_checked():
    for options, message in (
        ({"frozen": "encoder.*"}, "matches no parameter; one is 'layers.0.weight'"),
        ({"frozen": "*"}, "no parameter to train"),
        ({"accumulate": 0}, "positive integer"),
        ({"precision": "int8"}, "bfloat16"),
    ):
        with pytest.raises(tw.InputError, match=message):
            optim.Trainer(loss, network(), optim.SGD(), **options)


def mean_square(model, x):
    return tw.mean(model(x) ** 2)


def test_factors_whose_gradients_read_each_other():
    a, b, x = normal(4, 2), normal(2, 4), normal(5, 4)
    trainer = optim.Trainer(
        lambda p: tw.sum(x @ (p[0] @ p[1] + p[0] @ p[0].T)), [a, b], optim.SGD(1)
    )
    trainer.step()
    g = x.T @ np.ones((5, 4))
    np.testing.assert_allclose(trainer.parameters[0], a - g @ b.T - (g + g.T) @ a, atol=1e-5)
    np.testing.assert_allclose(trainer.parameters[1], b - a.T @ g, atol=1e-5)


def test_batch_norms_that_are_shared_recomputed_frozen_or_closed_over():
    shared, outside, x = nn.BatchNorm(2), nn.BatchNorm(2), normal(9, 2) + 3
    model = nn.Sequential(lambda x: outside(x), nn.BatchNorm(2), tw.checkpoint(shared), shared)
    trainer = optim.Trainer(mean_square, model, optim.SGD(0.1), frozen="layers.1.*")
    trainer.step(x)
    _, frozen, recomputed, last = trainer.parameters.layers
    assert recomputed.module is last and last.weight[0] < 1
    np.testing.assert_allclose(last.running_mean, x.mean(0) * 0.1 * 0.9, rtol=1e-4)
    assert not frozen.running_mean.any() and not outside.running_mean.any()


def test_an_empty_batch_leaves_the_running_statistics():
    trainer = optim.Trainer(lambda model, x: tw.sum(model(x)), nn.BatchNorm(2), optim.SGD(0.1))
    trainer.step(x := normal(9, 2) + 3)
    trainer.step(x[:0])
    np.testing.assert_allclose(trainer.parameters.running_mean, x.mean(0) * 0.1, rtol=1e-5)
    assert np.isfinite(trainer.parameters.running_var).all()


def test_a_modules_numbers_are_not_trained():
    class Scaled(nn.Module):
        def __init__(self):
            self.scales, self.heads = [0.5, 0.5], 2
            self.dropout, self.weight = nn.Dropout(np.float32(0.25)), np.float32(1)
            self.running_count = np.zeros((), np.int32)

        def forward(self, x):
            self.running_count = self.running_count + tw.sum(x > 0)
            scale = self.scales[0] * self.scales[1] * self.weight
            return self.dropout(tw.reshape(x, (self.heads, -1))) * scale

    trainer = optim.Trainer(mean_square, Scaled(), optim.SGD(0.1))
    trainer.step(np.ones(8, "f"))
    model = trainer.parameters
    assert (model.scales, model.dropout.rate, model.running_count) == ([0.5, 0.5], 0.25, 8)
    assert model.weight < 1


def test_what_would_silently_not_train_is_refused():
    layer = nn.Linear(2, 2)
    for model, message in (
        (nn.Sequential(tw.jit(layer), nn.Linear(2, 2)), "tw.jit hides"),
        (nn.Sequential(layer, layer.forward), "closes over the original layers.0.weight"),
        ([layer.weight, layer.weight.T], "views of one array"),
    ):
        with pytest.raises(tw.InputError, match=message):
            optim.Trainer(mean_square, model, optim.SGD()).step(normal(3, 2))


def test_a_module_that_holds_a_function_has_a_gradient():
    model, x = nn.Sequential(nn.Linear(3, 4), tw.relu, lambda h: 2 * h), normal(5, 3)
    found = tw.grad(lambda m: tw.sum(m(x)))(model)
    first = model.layers[0]
    assert found.layers[1:] == model.layers[1:]
    np.testing.assert_allclose(found.layers[0].bias, 2 * (x @ first.weight + first.bias > 0).sum(0))


def test_likely_slips_are_named():
    with pytest.raises(tw.InputError, match="the loss gives a tuple"):
        tw.optim.Trainer(lambda w: (w * w, w), np.float32(1), tw.optim.SGD(0.1)).step()
    with pytest.raises(tw.InputError, match="in each argument, not list"):
        nn.Sequential([tw.relu])


def test_a_run_that_is_left_loses_no_batch(device):
    trainer = optim.Trainer(
        lambda w, x: tw.sum(w * x), np.ones(1, "f"), optim.SGD(0), device=device
    )
    source = (np.float32([number]) for number in range(3))
    assert [next(trainer.run(source)) for _ in range(3)] == [0, 1, 2]


def test_a_parameter_that_no_batch_of_an_update_uses_does_not_decay():
    def loss(w, name):
        return tw.sum(w[name] * tw.stop_gradient(w["teacher"]))

    start = {name: np.ones(3, np.float32) for name in ("early", "late", "spare", "teacher")}
    trainer = optim.Trainer(loss, start, optim.SGD(0.5, weight_decay=0.5), accumulate=2)
    list(trainer.run([("early",), ("late",)]))
    assert [x[0] for x in trainer.parameters.values()] == [0.5, 0.5, 1, 1]
