"""`probe`, `profile` and `plan`, and their pages in Chromium."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from berts import save_encoder
from llamas import TINY, save_llama, save_model
from playwright.sync_api import sync_playwright
from support import require_tool
from transformers import AutoModelForCausalLM, T5Config, T5ForConditionalGeneration

import tilewright as tw
from tilewright.api import memory, outlines
from tilewright.api.devices import CPU, AnyGpu
from tilewright.api.limits import plans_of
from tilewright.api.load import PRECISIONS
from tilewright.cli.app import run
from tilewright.hardware.description import Usual, only_memory
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import family_for
from tilewright.profiling import models, probe
from tilewright.profiling.planning import plan
from tilewright.tuning import machine
from tilewright.tuning.probes import system

NAME = '<img src=x onerror="document.title=1">$a_{b$ &amp; \x1b[31m'
LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_llama(root / NAME)
    save_model(root / "mixture", "mixtral", **TINY, num_local_experts=4, num_experts_per_tok=2)
    save_encoder(root / "encoder")
    sizes = {"d_model": 32, "d_kv": 8, "num_heads": 2, "d_ff": 48, "vocab_size": 99}
    config = T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).save_pretrained(root / "t5")
    return root


@pytest.fixture(scope="module")
def look():
    """Opens a page, and gives its text and its number of charts."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_tool("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def look(path):
            requests.clear()
            page.goto(path.as_uri())
            assert requests == [path.as_uri()] and not page.locator("img, script").count()
            charts = page.locator("figure svg").all()
            assert all(chart.bounding_box()["height"] > 100 for chart in charts)
            return page.locator("body").inner_text(), len(charts)

        yield look


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(models, "SECONDS", 0)


def test_probe(tmp_path, monkeypatch, capsys, look):
    monkeypatch.setattr(probe, "SECONDS", 0.005)
    monkeypatch.setattr(system, "FILE_BYTES", 1 << 20)
    options = ["--device", "cpu", "--disk", str(tmp_path), "--network", "--json"]
    assert run(["probe", *options, "--html", str(tmp_path / "probe.html")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["latency"][-1]["seconds"] > 2 * found["latency"][0]["seconds"]
    for cache in found["caches"]:
        assert cache["discrepancy"] or 0.5 <= cache["measured"] / cache["reported"] <= 2
    text, charts = look(tmp_path / "probe.html")
    assert charts == 3 and [path.name for path in tmp_path.iterdir()] == ["probe.html"]
    for row in "int8 peak", "memory latency", "misalignment", "at random", "UDP", "Strides":
        assert row in text


@pytest.mark.parametrize("command, charts", [("profile", 4), ("plan", 1)])
def test_names_stay_text(command, charts, folders, tmp_path, capsys, look, hardware):
    assert run([command, str(folders / NAME), "--html", str(tmp_path / "page.html")]) == 0
    shown = NAME.replace("\x1b", "\\x1b")
    assert shown in capsys.readouterr().out
    text, drawn = look(tmp_path / "page.html")
    assert shown in text and drawn == charts


@pytest.mark.parametrize("kind, parts", [("mixture", 2), ("encoder", 1), ("t5", 2)])
def test_every_kind_of_model_is_profiled_and_planned(
    kind, parts, folders, tmp_path, capsys, hardware
):
    options = ["--prompt-tokens", "20", "--new-tokens", "3", "--batch", "2", "--json"]
    timeline = tmp_path / "trace.json"
    assert run(["profile", str(folders / kind), *options, "--timeline", str(timeline)]) == 0
    found = json.loads(capsys.readouterr().out)["parts"]
    assert len(found) == parts and json.loads(timeline.read_text())["traceEvents"]
    for row in (row for part in found for row in part["kernels"]):
        assert "/models/" in row["source"]["file"] and 0 < row["roof_share"] <= 1
        assert row["is_exact"] or row["name"].startswith(("map", "routed", "2 routed"))
    planned = plan(folders / kind, ["int8"], [2], [20], ["cpu", "h100"])
    assert all(case.prompt_rate > 0 for case in planned.inference)
    assert [bool(case.decode_rate) for case in planned.inference] == [parts == 2] * 2
    assert bool(planned.training) == (kind != "t5") and "H100" in str(planned)


@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_the_config_alone_gives_the_loaded_models_plan(folders, tmp_path, precision):
    shutil.copy(folders / "mixture/config.json", tmp_path)
    family = family_for((checkpoint := Checkpoint(tmp_path)).config)
    (outlined,) = outlines.inference(checkpoint, family, CPU, precision).plans
    (real,) = plans_of(tw.load(folders / "mixture", precision))

    def products(plan):
        return [(k.template, [n.operands[1].type for n in k.products]) for k in plan.kernels]

    assert products(outlined) == products(real)
    theirs = AutoModelForCausalLM.from_pretrained(folders / "mixture")
    assert outlines.parameter_count(family) == theirs.num_parameters()


def test_a_plan_takes_the_usual_rates_and_not_the_best(tmp_path, hardware, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 1}))
    rates = []
    for best, share in (1, 1), (2, 0.5), (2, 1):
        peaks = dict.fromkeys(hardware.rates, best * 10000000000.0)
        shared = replace(hardware, rates=peaks, stairs=only_memory(best * 1e9))
        shared = replace(shared, usual=Usual({"float32": share}, share))
        monkeypatch.setattr(machine, "measure", lambda gpu, shared=shared: shared)
        (case,) = plan(tmp_path, ["int8"], [1], [64], ["cpu"]).inference
        rates.append((case.prompt_rate, case.decode_rate))
    np.testing.assert_allclose(rates, np.outer([1, 1, 2], rates[0]), rtol=0.01)


def test_activations_grow_with_the_context(tmp_path):
    mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    sizes = {"num_hidden_layers": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | mixtral | sizes))
    lessons = plan(tmp_path, ["lossless"], [1], [16, 256, 512], ["H200"]).training
    each = [lesson.activation_bytes / lesson.context for lesson in lessons]
    assert min(each) > 4 * 2 * 28672 and max(each) < 1.5 * min(each)


def test_loading_accepts_the_layout_that_is_planned(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 8}))
    found = plan(tmp_path, ["lossless", "float8"], [16, 1000], [8191], ["L4"])
    assert {case.batch for case in found.inference} == {16, 64} and "at most 64" in str(found)
    fitting = [case for case in found.inference if case.layout]
    assert [case.layout.ranks for case in fitting] == [1, 2, 1]  # float8 is never sharded
    family = family_for((checkpoint := Checkpoint(tmp_path)).config)
    monkeypatch.setattr(memory, "available_memory", lambda: 1 << 50)
    for case in fitting:
        device = AnyGpu()
        device.own_memory, device.own_share = lambda: 22 << 30, 1 / case.layout.ranks
        device.kv_share = case.layout.kv_share
        precision = PRECISIONS[case.precision](checkpoint, family, None, device, None)
        kv_bytes = case.batch * 8192 * 8 * 2 * 8 * 128 * 2
        assert memory.count_pages(precision, "bfloat16", kv_bytes, 8192) == case.batch * 128


def test_a_large_model_is_laid_out_and_ranked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 20}))
    devices = ["T4", "L4", "A100", "H200", "EPYC 7763"]
    found = plan(tmp_path, ["lossless", "int4"], devices=devices, goal=100)
    assert found.parameters == 20 * 855_654_400 + 2 * 128256 * 8192 + 8192
    cases = {case[:2]: case for case in found.inference}
    # 38 GB in bfloat16 and 12 GB in int4.
    assert [cases[name, None].layout.ranks for name in devices[:3]] == [4, 2, 1]
    assert cases["T4", "int4"].layout.ranks == 1
    fastest = cases["H200", None]
    assert 0.6 < fastest.decode_rate / (4800 / 36.3) < 1 and fastest.decode_bound == "bandwidth"
    assert cases["EPYC-7763", None].prompt_bound == "compute"
    assert [case.device for case in found.ranking] == ["H200", "A100", "L4"][: len(found.ranking)]
    assert len(found.ranking) >= 2 and all(case.decode_rate >= 100 for case in found.ranking)
    # 77 GB each for the values, the gradients and two moments.
    layouts = {case.device: (case.strategy, case.devices) for case in found.training}
    assert layouts["EPYC-7763"] == ("data_parallel", 1)
    (h200,) = (case for case in found.training if case.device == "H200")
    assert layouts["H200"] == (None, None) and 3 <= h200.fully_sharded <= 4
    assert "does not run on T4" in str(found)


def test_a_plan_says_what_it_tried_and_what_does_not_fit(tmp_path):
    config = LLAMA_70B | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = plan(tmp_path, ["lossless"], [16], [8192], ["H100"], goal=1e9)
    (case,) = found.training
    assert case.context == 8192 and case.activation_bytes > 16 * 8192 * 128256 * 4
    assert (case.devices, case.fully_sharded) == (None, None)
    assert "None does at batch 16 and context 8,191" in str(found)
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1}))
    with pytest.raises(tw.InputError, match="a context of 1 token"):
        plan(tmp_path, devices=["H100"])


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ("plan --device H1000", "not one of cpu, cuda"),
        ("plan --precision int3", "'int3' is not one of"),
        ("plan --batch 0", "the batch is 0"),
        ("plan --context 99999999", "the context is 99,999,999"),
        ("plan --goal nan", "positive number"),
        ("plan --precision float8 --device A100", "none of those devices has float8"),
        ("plan --html none/page.html", "a folder that exists"),
        ("profile --metric speed", "'speed' is not one of"),
        ("profile --prompt-tokens 99999999", "context holds"),
    ],
)
def test_bad_options_are_named(folders, arguments, complaint, capsys):
    command, *options = arguments.split()
    assert run([command, str(folders / NAME), *options]) == 1
    assert complaint in capsys.readouterr().err
