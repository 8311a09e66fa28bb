"""The Hub's client reads its settings on import, so each load here runs in a process of its own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from tokenizers import Tokenizer, models

from tilewright.models.checkpoint import Checkpoint

FIRST, SECOND = "1" * 40, "2" * 40
SHARDS = {
    f"{name}.safetensors": safetensors.numpy.save({name: np.ones(50_000, np.float32)})
    for name in "ab"
}
SMALL_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "model.safetensors.index.json": json.dumps({"weight_map": {n[0]: n for n in SHARDS}}).encode(),
}
UNWANTED = {"consolidated.safetensors": b"stray", "pytorch_model.bin": b"pickle"}

LOAD = """
import json, sys
from tilewright.errors import ModelError
from tilewright.models.checkpoint import Checkpoint
report = dict(progress=[])
record = lambda *event: report["progress"].append(event)
{before}
try:
    checkpoint = Checkpoint("owner/tiny", record)
    checkpoint.fetch({extra})
    report["tensors"] = {weights} and sorted(checkpoint.weights())
    {after}
except (ModelError, KeyboardInterrupt) as error:
    report["error"] = str(error)
print(json.dumps(report | dict(client="huggingface_hub.utils" in sys.modules)))
"""


def listed(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": "0"}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
    return entry | {"lfs": large} if name.endswith(".safetensors") else entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        commit = next((commit for commit in hub.commits if commit in path), hub.main)
        files = hub.commits[commit]
        if hub.silent or (hub.stalled and hub.stalled in path):
            hub.closing.wait()
        elif hub.refusal:
            self.reply(hub.refusal[0], b"", {"X-Error-Code": hub.refusal[1]})
        elif "/tree/" in path:
            tree = [listed(name, content) for name, content in files.items()]
            self.reply(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": "owner/tiny", "sha": commit}).encode(), {})
        elif (content := files.get(path.split("/", 5)[-1])) is not None:
            etag = hashlib.new("sha256" if "safetensors" in path else "sha1", content).hexdigest()
            self.reply(200, content, {"X-Repo-Commit": commit, "ETag": etag})
        else:
            self.reply(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-HF-Warning": "unauthenticated; Please log in"}
        for header in (usual | headers).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    """A Hub on loopback with one model, and a cache of its own for those who load from it."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.closing, self.requests = home, threading.Event(), []
        self.commits, self.main = {FIRST: SMALL_FILES | SHARDS | UNWANTED}, FIRST
        self.silent, self.refusal, self.stalled = False, None, None
        self.repository = home / "hub/models--owner--tiny"
        self.snapshot = self.repository / "snapshots" / FIRST

    def load(self, weights=True, before="", after="", extra=(), **settings):
        self.requests.clear()
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= settings | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        script = LOAD.format(weights=weights, before=before, after=after, extra=extra)
        command = [sys.executable, "-c", script]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert run.stderr == ""
        report = json.loads(run.stdout)
        assert "\n" not in report.get("error", "")
        return report

    def downloads(self):
        return sorted(
            path.rpartition("/")[2]
            for method, path in self.requests
            if method == "GET" and "/resolve/" in path
        )

    def remove(self, file):
        (self.snapshot / file).resolve().unlink()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_weights_come_later_with_progress_from_the_same_revision(hub):
    hub.load(weights=False)
    assert hub.downloads() == sorted(SMALL_FILES)
    hub.commits[SECOND], hub.main = SMALL_FILES | dict.fromkeys(SHARDS, b"newer"), SECOND
    report = hub.load()
    assert report["tensors"] == ["a", "b"]
    assert hub.downloads() == sorted(SHARDS)
    stages, done, totals = zip(*report["progress"], strict=True)
    total = sum(map(len, SHARDS.values()))
    assert (set(stages), set(totals)) == ({"Downloading"}, {total})
    assert (done[0], done[-1], list(done)) == (0, total, sorted(done))


def test_a_timeout_of_decades_is_no_obstacle(hub):
    assert hub.load(HF_HUB_ETAG_TIMEOUT="1500000000").get("tensors") == ["a", "b"]


def test_a_cached_model_needs_neither_the_network_nor_the_client(hub):
    hub.load()
    hub.silent = True
    expected = {"tensors": ["a", "b"], "progress": [], "client": False}
    assert (hub.load(), hub.requests) == (expected, [])
    assert (hub.load(HF_HUB_OFFLINE="1"), hub.requests) == (expected, [])
    shutil.rmtree(hub.repository / "trees")  # as if fetched file by file, by another client
    assert (hub.load(), hub.requests) == (expected, [])


def test_a_half_cached_model_completes_itself_unless_offline(hub):
    hub.load()
    for file in ("chat_template.jinja", "b.safetensors"):
        hub.remove(file)
        assert f"without {file}, and HF_HUB_OFFLINE" in hub.load(HF_HUB_OFFLINE="1")["error"]
        assert hub.requests == []
        assert hub.load()["tensors"] == ["a", "b"]
        assert hub.downloads() == [file]


def test_a_model_that_another_client_began_completes_itself(hub):
    hub.load(weights=False)
    hub.remove("chat_template.jinja")
    shutil.rmtree(hub.repository / "trees")
    assert hub.load()["tensors"] == ["a", "b"]
    assert hub.downloads() == [*SHARDS, "chat_template.jinja"]


def test_further_files_are_fetched_unless_known_not_to_exist(hub):
    hub.commits[FIRST] |= {"1_Pooling/config.json": b"[]"}
    extra = ["1_Pooling/config.json", "modules.json"]
    hub.load()
    shutil.rmtree(hub.repository / "trees")  # as transformers leaves it, with no need of these
    assert "without 1_Pooling/config.json" in hub.load(extra=extra, HF_HUB_OFFLINE="1")["error"]
    assert "error" not in hub.load(extra=extra)
    assert (hub.snapshot / extra[0]).read_bytes() == b"[]"
    assert (hub.load(extra=extra)["client"], hub.requests) == (False, [])

    shutil.rmtree(hub.repository / "trees")
    (hub.repository / ".no_exist" / FIRST).mkdir(parents=True, exist_ok=True)
    (hub.repository / ".no_exist" / FIRST / "modules.json").touch()
    assert (hub.load(extra=extra)["client"], hub.requests) == (False, [])


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_bare_vocabulary_is_fetched_only_in_place_of_a_tokenizer(hub, has_tokenizer):
    hub.commits[FIRST] |= {"vocab.txt": b"[UNK]"}
    if not has_tokenizer:
        del hub.commits[FIRST]["tokenizer.json"]
    hub.load()
    assert ("vocab.txt" in hub.downloads()) != has_tokenizer
    assert (hub.load()["client"], hub.requests) == (False, [])


def test_offline_makes_no_request_for_a_new_model(hub):
    assert "neither a folder nor cached" in hub.load(HF_HUB_OFFLINE="1")["error"]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, "RepoNotFound"), "owner/tiny is neither a folder nor a model"),
        ((403, "GatedRepo"), "owner/tiny is gated"),
        ((503, ""), "HTTP 503"),
    ],
)
def test_a_refusal_is_explained(hub, refusal, cause):
    hub.refusal = refusal
    assert cause in hub.load()["error"]


def test_a_hub_that_never_answers_is_given_up_on(hub):
    hub.silent = True
    assert "check the connection" in hub.load(HF_HUB_ETAG_TIMEOUT="1")["error"]


def test_a_hub_that_stops_answering_is_given_up_on(hub):
    hub.stalled = "/revision/"
    assert "check the connection" in hub.load(HF_HUB_ETAG_TIMEOUT="1")["error"]


def test_a_file_that_differs_from_the_hubs_is_refused(hub):
    verify = "checkpoint.weights().verify()"
    assert "error" not in hub.load(after=verify)
    blob = (hub.snapshot / "b.safetensors").resolve()
    blob.write_bytes(blob.read_bytes()[:-8] + bytes(8))
    assert f"differs from the file on the Hub: delete {blob}" in hub.load(after=verify)["error"]
    shutil.rmtree(hub.repository / "trees")  # as transformers leaves it
    assert "differs from the file" in hub.load(after=verify)["error"]
    blob.unlink()
    assert "error" not in hub.load(after=verify)


def test_generation_settings_that_another_client_left_out_are_fetched(hub):
    hub.commits[FIRST] |= {"generation_config.json": b'{"repetition_penalty": 1.5}'}
    hub.load()
    for file in "generation_config.json", "tokenizer.json", "chat_template.jinja":
        hub.remove(file)
    hub.commits[FIRST]["tokenizer.json"] = Tokenizer(models.BPE()).to_str().encode()
    (hub.snapshot / "tokenizer.json").write_bytes(hub.commits[FIRST]["tokenizer.json"])
    shutil.rmtree(hub.repository / "trees")
    before = "from tilewright.api.generating import TextSettings"
    after = "report['defaults'] = TextSettings.fetch(checkpoint).defaults"
    assert hub.load(before=before, after=after)["defaults"]["repetition_penalty"] == 1.5
    assert "error" not in hub.load(before=before, after=after, HF_HUB_OFFLINE="1")


def test_one_file_is_preferred_to_shards_unless_they_are_here(hub):
    hub.commits[FIRST] |= {"model.safetensors": safetensors.numpy.save({"c": np.ones(1, "f")})}
    assert hub.load()["tensors"] == ["c"]
    hub.remove("model.safetensors")
    for name, content in SHARDS.items():
        (hub.snapshot / name).write_bytes(content)
    assert hub.load(HF_HUB_OFFLINE="1")["tensors"] == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tiny.Q8_0.gguf": b"GGUF"}, "has no config.json"),
        ({"config.json": b"{}"} | UNWANTED, "reads only safetensors"),
        (SMALL_FILES | {"a.safetensors": SHARDS["a.safetensors"]}, "b.safetensors"),
    ],
)
def test_an_unusable_repository_is_refused_before_any_weights_download(hub, files, cause):
    hub.commits[FIRST] = files
    assert cause in hub.load()["error"]
    assert set(hub.downloads()) <= set(SMALL_FILES)


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (
            "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))",
            "cannot save owner/tiny",
        ),
        (
            "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=10)",
            "needs 390.8 KiB of disk and 10 B is free",
        ),
        ("def record(stage, done, total):\n  if done: raise KeyboardInterrupt('stop')", "stop"),
    ],
    ids=["disk fills", "disk is full", "Ctrl-C"],
)
def test_a_stopped_download_leaves_no_partial_file(hub, before, cause):
    assert cause in hub.load(before=before)["error"]
    assert len(list((hub.repository / "blobs").iterdir())) == len(SMALL_FILES)


def test_a_real_model_reads_as_the_safetensors_package_reads_it():
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert checkpoint.config.integer("hidden_size") == 576
    assert (checkpoint.folder / "tokenizer.json").exists()
    weights = checkpoint.weights()
    with safetensors.safe_open(checkpoint.folder / "model.safetensors", "numpy") as reference:
        assert sorted(weights) == sorted(reference.keys())
        for name in weights:
            tensor = reference.get_tensor(name)
            assert weights.read(name, tensor.shape).tobytes() == tensor.tobytes()


def test_a_quantised_folder_is_recognised_unless_the_original_is_beside_it(hub):
    metadata = {"tilewright_format": "1", "precision": "int8"}
    quantised = {"tilewright.safetensors": safetensors.numpy.save({"q": np.ones(1, "f")}, metadata)}
    hub.commits[FIRST] |= quantised
    assert hub.load()["tensors"] == ["a", "b"]
    shutil.rmtree(hub.repository)
    del hub.commits[FIRST]["model.safetensors.index.json"]
    report = hub.load(weights=False, after="report['precision'] = checkpoint.stored_precision()")
    assert report["precision"] == "int8" and not (hub.snapshot / "tilewright.safetensors").exists()
    assert hub.load()["tensors"] == hub.load(HF_HUB_OFFLINE="1")["tensors"] == ["q"]
