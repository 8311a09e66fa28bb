"""Models on real ranks, against the same on one."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from runpy import run_path

import devices
import numpy as np
import pytest
from berts import save_encoder
from llamas import SMOL_135M, TINY, save_llama, save_model
from ranks import ADDRESSES, children, is_alive, run_ranks, started, two_hosts
from servers import serving
from support import relative_error, wait_for
from t5s import save_t5

import tilewright as tw
from tilewright.api import int4
from tilewright.api.saving import quantize
from tilewright.distributed.columns import _head_bounds
from tilewright.progress import silent

SCRIPT = Path(__file__).with_name("serving_ranks.py")
results = run_path(str(SCRIPT))["results"]
DEEP = TINY | {"num_hidden_layers": 3}
EXPERTS = TINY | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 42}
GPT2 = {"vocab_size": 211, "n_embd": 66, "n_layer": 2, "n_head": 3, "bos_token_id": 0}


def in_int4(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int4, "SEQUENCES", 2)
        source = save_llama(folder.with_name("source"), tie_word_embeddings=True)
        quantize(str(source), "int4", folder, silent)


def model(kind, **settings):
    return lambda folder: save_model(folder, kind, **settings)


# Each has a way to save it; tensor, pipeline and expert parallelism; and other settings.
CASES = {
    "gpt2, with 3 heads for 2": (model("gpt2", **GPT2), (2, 1), {}),
    "an int4 folder": (in_int4, (2, 1), {}),
    "mixtral, by columns": (model("mixtral", **TINY, num_local_experts=3), (2, 1), {}),
    "experts in int8": (model("qwen3_moe", **EXPERTS), (2, 1, True), {"precision": "int8"}),
    "gemma's pipeline": (model("gemma3_text", **DEEP, head_dim=20), (1, 2), {}),
    "4 ranks for 2 KV heads": (model("qwen2", **TINY), (4, 1), {"kv_precision": "int8"}),
    "t5, both ways": (lambda f: save_t5(f, num_decoder_layers=3), (2, 2), {}),
    "mpnet, both ways": (lambda f: save_encoder(f, "mpnet"), (2, 2), {}),
}
if not devices.HAS_GPU:  # NCCL would need a GPU for each rank
    CASES["interpreted"] = (save_llama, (2, 2), {"device": "cuda"})


@pytest.fixture(scope="module")
def folders(tmp_path_factory, request):
    """Of the cases that were selected. Those with as many ranks share one start."""
    root, jobs = tmp_path_factory.mktemp("ranks"), defaultdict(list)
    names = [
        x.callspec.params["name"]
        for x in request.session.items
        if "folders" in x.fixturenames and x.path == request.path
    ]
    folders = {name: root / str(number) for number, name in enumerate(names)}
    for name, folder in folders.items():
        save, arrangement, settings = CASES[name]
        save(folder)
        job = f"{folder}.npz", arrangement, {"name": str(folder), **settings}
        jobs[arrangement[0] * arrangement[1]].append(job)
    for count, own in jobs.items():
        (root / "jobs").write_text(json.dumps(own))
        run_ranks(count, SCRIPT, root / "jobs")
    return folders


@pytest.mark.parametrize("name", CASES)
def test_ranks_give_what_one_does(folders, name):
    _, (_, _, *spreads), settings = CASES[name]
    found = np.load(f"{folders[name]}.npz")
    if "device" in settings:
        assert relative_error(found["values"], results(tw.load(folders[name]), 9)["values"]) < 1e-5
        return
    alone = tw.load(folders[name], **settings)
    for kind, expected in results(alone).items():
        np.testing.assert_array_equal(found[kind], expected)
    if spreads:
        assert found["taken"].max() < 1.1 * found["taken"].mean()


def test_a_rank_holds_only_its_share(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    parallel = tw.load(save_llama(tmp_path, **wide, vocab_size=512), tensor_parallel=2)
    matrices = 2 * (256 * 512 + 256 * 256 + 3 * 256 * 512) + 256 * 512
    assert parallel.ranks.rank.weight_bytes == 4 * matrices // 2

    # They listen on loopback only, and the other leaves with the model.
    (other,) = (
        p for p in children(os.getpid()) if b"parallel" in Path(f"/proc/{p}/cmdline").read_bytes()
    )
    sockets = {os.readlink(each) for each in Path(f"/proc/{other}/fd").iterdir()}
    lines = [line.split() for kind in ("tcp", "tcp6") for line in open(f"/proc/net/{kind}")]  # noqa: SIM115
    hosts = {line[1].partition(":")[0] for line in lines if f"socket:[{line[9]}]" in sockets}
    assert hosts == {socket.inet_aton("127.0.0.1")[::-1].hex().upper()}
    parallel.ranks.close()
    assert not is_alive(other)


def test_a_rank_that_stalls_ends_the_request_in_time(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_RANK_TIMEOUT", "5")
    folder, before = save_llama(tmp_path), set(children(os.getpid()))
    parallel = tw.load(folder, pipeline_parallel=2)
    (other,) = set(children(os.getpid())) - before
    os.kill(other, signal.SIGSTOP)
    for most in 20, 1:
        start = time.monotonic()
        with pytest.raises(tw.RankError, match="does not answer"):
            parallel.generate([1, 2], max_new_tokens=3)
        assert time.monotonic() - start < most
    assert not is_alive(other)


GENERATING = """
import os, signal, sys, time, tilewright as tw
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
model = tw.load(sys.argv[1], tensor_parallel=2)
if not (fork := os.fork()):
    time.sleep(60)
    os._exit(0)
print(fork, flush=True)
while True:
    model.generate([1, 2], max_new_tokens=50, ignore_eos=True)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ranks_wait_for_a_suspended_parent_and_end_with_it(tmp_path, ending):
    command = sys.executable, "-c", GENERATING, save_llama(tmp_path)
    timeout = "2" if ending == signal.SIGKILL else "100"
    environment = os.environ | {"TILEWRIGHT_RANK_TIMEOUT": timeout}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        fork = int(parent.stdout.readline())
        (rank,) = set(children(parent.pid)) - {fork}
        try:
            time.sleep(0.5)
            os.kill(parent.pid if ending == signal.SIGKILL else rank, signal.SIGSTOP)
            time.sleep(3)
            assert is_alive(rank)
            parent.send_signal(ending)
            parent.wait(20)
            wait_for(lambda: not is_alive(rank), 10)
        finally:
            for each in filter(is_alive, (parent.pid, fork, rank)):
                os.kill(each, signal.SIGKILL)


def test_a_server_reports_a_dead_rank_and_leaves_no_orphan(tmp_path):
    request = {"model": "m", "input": "a b c"}
    with serving(save_encoder(tmp_path), "--name", "m", "--tensor-parallel", 3) as server:
        status, reply = server.ask("/v1/embeddings", request)
        expected = tw.load(tmp_path).embed("a b c").ravel()
        assert status == 200 and relative_error(reply["data"][0]["embedding"], expected) < 1e-6
        first, second = children(server.process.pid)
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: server.ask("/health")[0] == 503, 10)
        status, reply = server.ask("/v1/embeddings", request)
        assert status == 500 and "another rank has ended" in reply["error"]["message"]
    wait_for(lambda: not is_alive(second), 10)


@pytest.mark.slow
def test_two_hosts_under_torchrun():
    options = [
        "--max-new-tokens",
        "12",
        "--temperature",
        "0",
        "--raw",
        "--json",
        "--tensor-parallel",
        "2",
    ]
    expected = tw.load(SMOL_135M).generate("The sea", max_new_tokens=12, temperature=0)

    def command(host, number):
        place = f"--nnodes 2 --node-rank {number} --master-addr {ADDRESSES[0]}".split()
        run = "-m", "tilewright", "generate", SMOL_135M, "The sea", *options
        return started(
            [*host, sys.executable, "-m", "torch.distributed.run", *place, *run], HF_HUB_OFFLINE=1
        )

    with two_hosts() as hosts, command(hosts[0], 0) as first, command(hosts[1], 1) as second:
        assert (first.wait(300), second.wait(30)) == (0, 0), first.log() + second.log()
        assert (
            json.loads(re.search(r"^\{.*", first.log(), re.MULTILINE)[0])["text"] == expected.text
        )
        assert "token_ids" not in second.log()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 0}, "tensor_parallel is 0, but must be a positive integer"),
        ({"expert_parallel": True}, "spreads experts over tensor_parallel ranks"),
        ({"pipeline_parallel": 2}, "pipeline_parallel is 2, but the model has 1 layers"),
        ({"tensor_parallel": 64}, r"is 64, but the model has \d+ attention heads"),
    ],
)
def test_what_cannot_be_cut_so_is_refused_by_name(tmp_path, settings, message, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a rank"))
    with pytest.raises(tw.InputError, match=message):
        tw.load(save_llama(tmp_path, num_hidden_layers=1), **settings)


def test_every_rank_gets_heads_of_whole_groups_or_of_one():
    for kv_heads, each, ranks in np.ndindex(9, 5, 13):
        if 0 < ranks <= kv_heads * each:
            bounds = _head_bounds(kv_heads * each, kv_heads, ranks)
            for start, stop in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
                assert start < stop
                assert start // each == (stop - 1) // each or start % each == stop % each == 0
