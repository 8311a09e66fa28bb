"""Training on real ranks, against one process."""

import re
import sys
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
from ranks import ADDRESSES, run_ranks, started, two_hosts
from support import normal

import tilewright as tw
from tilewright import distributed, nn, optim

HERE = Path(__file__).parent
SCRIPT = run_path(str(HERE / "training_ranks.py"))


def test_ranks_follow_one_process_which_can_take_over(tmp_path):
    run_ranks(4, HERE / "training_ranks.py", tmp_path)
    for kind in SCRIPT["SETTINGS"]:
        alone = SCRIPT["trainer"](kind)
        expected = SCRIPT["train"](alone, 10)
        np.testing.assert_allclose(np.load(tmp_path / f"{kind}.npy"), expected, rtol=1e-5)
        alone.load(tmp_path / kind)
        np.testing.assert_allclose(SCRIPT["train"](alone, 10), expected[5:], rtol=1e-5)


@pytest.mark.slow
def test_two_hosts_outlive_a_death_in_a_save_and_the_loss_of_one_in_a_step(tmp_path):
    np.save(data := tmp_path / "data.npy", np.random.default_rng(0).integers(9, size=(40, 65)))
    settings = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=5"

    def agent(host, number):
        options = f"""--nnodes 1:2 --max-restarts 5 --rdzv-backend c10d --rdzv-id job
            --rdzv-endpoint {ADDRESSES[0]} --local-addr {ADDRESSES[number]}
            --rdzv-conf {settings},is_host={number == 0}"""
        work = data, tmp_path / "state", *["--steps", "12", "--save-every", "3", "--layers", "1"]
        torchrun = sys.executable, "-m", "torch.distributed.run", *options.split()
        return started([*host, *torchrun, HERE / "dying_rank.py", *work])

    with two_hosts() as hosts, agent(hosts[0], 0) as first, agent(hosts[1], 1):
        assert first.wait(400) == 0, first.log()
        steps = re.findall(r"step (\d+) on (\d): (\S+)", first.log())
    gpt = run_path(str(HERE.parents[1] / "examples/gpt.py"))
    nn.seed(0)
    alone = optim.Trainer(gpt["loss"], gpt["GPT"](256, 64, 128, 4, 1), optim.AdamW(1e-3))
    expected = list(alone.run(distributed.batches(data, size=16, stop=12)))
    assert {"in a save", "host, in a step"} <= {each.name for each in tmp_path.iterdir()}
    assert {int(step) for step, _, _ in steps} == set(range(1, 13)) and steps[-1][1] == "1"
    for step, _, loss in steps:
        assert float(loss) == pytest.approx(expected[int(step) - 1], rel=1e-4)
    assert not list(tmp_path.glob(".*.partial"))


def test_buckets_leave_during_the_backward_pass_and_are_used_as_they_arrive():
    layers = [nn.Linear(1500, 1500, bias=False) for _ in range(3)]
    trainer = optim.Trainer(
        lambda model, x: tw.mean(model(x) ** 2),
        nn.Sequential(layers[0], tw.tanh, layers[1], tw.tanh, layers[2]),
        optim.AdamW(),
        sharding_strategy="data_parallel",
    )
    kinds = " ".join(kernel.template for kernel in trainer.inspect(normal(4, 1500))._plan.kernels)
    assert re.search(r"(gemm.* all_reduce.*){3} (wait (map ?)+){3}$", kinds), kinds
    times = trainer.measure(normal(4, 1500), steps=2)
    assert [size // 1000 for _, size in times.buckets] == [9000] * 3
    assert 0 < times.buckets[0][0] < times.buckets[2][0] and times.update > 0


def test_after_a_failed_step_a_rank_refuses_to_go_on():
    own = SCRIPT["trainer"]("data_parallel", "data_parallel")
    with pytest.raises(IndexError):
        own.step(normal(2, 130), np.array([0, 7]))
    with pytest.raises(tw.RankError, match="an earlier step failed"):
        own.step(normal(2, 130), np.array([0, 1]))
    with pytest.raises(tw.InputError, match="sharding_strategy is 'fsdp': use data_parallel"):
        SCRIPT["trainer"]("data_parallel", "fsdp")


def test_a_weight_that_cannot_be_known_is_asked_for():
    own = optim.Trainer(
        lambda w, a, b: w * tw.mean(a) * tw.mean(b),
        1.0,
        optim.SGD(),
        sharding_strategy="data_parallel",
    )
    with pytest.raises(tw.InputError, match=r"call tw\.distributed\.count_as"):
        own.step(normal(2), normal(3))


@pytest.mark.parametrize("seed", [None, 5])
def test_no_sample_is_lost_or_repeated_as_the_ranks_change(tmp_path, monkeypatch, seed):
    np.save(path := tmp_path / "rows.npy", np.arange(21))
    seen = []
    for number, ranks in enumerate([1, 3, 2, 7, 4, 1]):
        for rank in range(ranks):
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            monkeypatch.setenv("RANK", str(rank))
            seen += next(distributed.batches(path, size=7, start=number, seed=seed))[0].tolist()
    assert sorted(seen[:21]) == sorted(seen[21:]) == list(range(21))
    assert (seen[:21] == seen[21:]) == (seed is None)
    with pytest.raises(tw.InputError, match=r"one length above 0, not \[3, 21\]"):
        distributed.batches(path, np.ones(3), size=2)
