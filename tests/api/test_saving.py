"""Quantised folders, and caches that are filled ahead of time."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg
import torch
from berts import PROSE, save_encoder
from llamas import divergence, edit_config, reference_logits, save_llama, save_model
from safetensors import safe_open
from support import run_python
from transformers import AutoConfig, AutoModelForCausalLM

import tilewright as tw
from tilewright import store
from tilewright.api import folders, int4, memory
from tilewright.cli.app import run
from tilewright.lang import trees
from tilewright.models.config import Config
from tilewright.models.families import FAMILIES, family_for
from tilewright.models.weights import Weight

TOKENS = list(range(1, 40))
VERSION_1 = Path(__file__).parent / "version_1"
FILE = "tilewright.safetensors"
PINNED = {
    "gemma3": "1f4a0d", "gemma3_text": "1f4a0d", "gpt2": "1c262e", "llama": "85e7a8",
    "ministral": "85e7a8", "mistral": "85e7a8", "mixtral": "2f5b6a", "qwen2": "e0b1bb",
    "qwen3": "0015a3", "qwen3_moe": "d156e9", "bert": "9d81b6", "roberta": "9d81b6",
    "xlm-roberta": "9d81b6", "distilbert": "a539d7", "mpnet": "f37dab", "t5": "f08c94",
}  # fmt: skip


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr(int4, "SEQUENCES", 16)
    monkeypatch.setattr(int4, "LENGTH", 32)


def quantized(source, precision):
    out = source.with_name(f"{source.name}-{precision}")
    assert run(["quantize", str(source), "--precision", precision, "--out", str(out)]) == 0
    return out


def save_gpt2(folder):
    return save_model(
        folder, "gpt2", n_embd=40, n_positions=64, n_layer=1, n_head=2, vocab_size=211
    )


def save_mixture(folder):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 40,
        "num_attention_heads": 4,
        "vocab_size": 211,
    }
    routing = {"num_local_experts": 3, "num_experts_per_tok": 3}
    return save_model(
        folder, "mixtral", num_hidden_layers=1, num_key_value_heads=2, **sizes, **routing
    )


@pytest.mark.parametrize(
    ("save", "precision"),
    [(save_gpt2, "int4"), (save_mixture, "int4"), (save_llama, "int16"), (save_llama, "bfloat16")],
)
def test_a_folder_gives_the_bits_of_its_source_without_it(tmp_path, save, precision):
    source = save(tmp_path / "model")
    (source / "secret.txt").touch()
    expected, out = tw.load(source, precision).logits(TOKENS), quantized(source, precision)
    assert (out / FILE).stat().st_size < 0.7 * (source / "model.safetensors").stat().st_size
    shutil.rmtree(source)
    stages = set()
    model = tw.load(out, progress=lambda stage, *_: stages.add(stage))
    np.testing.assert_array_equal(model.logits(TOKENS), expected)
    assert model.precision == precision and stages == {"Packing", "Saving"}
    assert sorted(os.listdir(out)) == ["config.json", "generation_config.json", FILE]


def test_an_encoder_keeps_its_tokenizer_and_its_exact_copy(tmp_path):
    source, texts = save_encoder(tmp_path / "model", num_hidden_layers=1), ["no", PROSE[0][:30]]
    kind = "sentence_transformers.models."
    modules = [
        {"type": kind + "Transformer", "path": ""},
        {"type": kind + "Pooling", "path": "a/b"},
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "a/b").mkdir(parents=True)
    (source / "a/b/config.json").write_text('{"pooling_mode": "max"}')
    expected = tw.load(source, "int8").embed(texts)
    np.testing.assert_array_equal(tw.load(quantized(source, "int8")).embed(texts), expected)


def decoded(tensors, name, depth):
    """A matrix, by the manual's description of the format."""
    if f"{name}.codes" in tensors:
        words = tensors[f"{name}.codes"].view(np.uint8).astype(int)
        words = words.reshape(len(words), -1, 4)
        codes = np.concat([words & 15, words >> 4], axis=2).reshape(len(words), -1) - 8
        values = codes * tensors[f"{name}.multipliers"].repeat(64, 1)
    else:
        values = tensors[f"{name}.values"]
    blocks = (values * tensors[f"{name}.scales"][:, None]).reshape(len(values), -1, 64)
    rotated = (blocks @ scipy.linalg.hadamard(64) / 8).reshape(len(values), -1)
    return rotated[:, :depth] * tensors[f"{name}.channel_scales"]


def test_version_1_means_what_the_manual_says_on_every_processor(isa):
    """This folder is never to be written again: it stands for those that users have stored."""
    tensors = safetensors.numpy.load_file(VERSION_1 / FILE)
    assert {name.rpartition(".")[2] for name in tensors} >= {"codes", "values", "offsets"}
    peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(VERSION_1))
    for name, weight in peer.named_parameters():
        name = name.replace("model.embed_tokens", "lm_head")  # they are tied
        name = next(
            each
            for each in (name, name.removeprefix("model."))
            if any(t.startswith(each) for t in tensors)
        )
        values = tensors[name] if name in tensors else decoded(tensors, name, weight.shape[1])
        weight.data = torch.tensor(values, dtype=torch.float32)
    actual = tw.load(VERSION_1).logits(TOKENS)
    assert divergence(reference_logits(peer, TOKENS), actual) < 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, m: m.update(tilewright_format="2"), "has the format '2'.*upgrade"),
        (lambda t, m: t.pop("lm_head.weight.scales"), r"lm_head\.weight\.scales is missing"),
        (lambda t, m: t.update({"lm_head.weight.values": np.int8([1])}), "not int8 of shape"),
        (lambda t, m: t["lm_head.weight.offsets"].fill(np.nan), "holds NaN"),
        (lambda t, m: t.update({"model.norm.weight.offsets": np.ones(1, "f")}), "has no place"),
        (lambda t, m: m.pop("precision"), "lacks its metadata"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(tmp_path, change, message):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.numpy.load_file(tmp_path / FILE)
    with safe_open(tmp_path / FILE, "numpy") as file:
        metadata = file.metadata()
    change(tensors, metadata)
    safetensors.numpy.save_file(tensors, tmp_path / FILE, metadata)
    with pytest.raises(tw.ModelError, match=message):
        tw.load(tmp_path)
    with pytest.raises(tw.InputError, match="is already in int4"):
        tw.load(VERSION_1, "int8")


def test_the_stored_names_of_every_family_stay_as_they_are():
    """They are part of the format. To rename a tensor, raise its version and migrate."""
    digests = {}
    for kind in FAMILIES:
        settings = AutoConfig.for_model(kind).to_dict()
        for part in (settings, settings.get("text_config", {})):
            part.update(
                num_hidden_layers=1, n_layer=1, n_layers=1, num_layers=1, num_decoder_layers=1
            )
            part.pop("layer_types", None)
        leaves = []
        parameters = family_for(Config(settings)).parameters()
        trees.flatten(parameters, lambda item: isinstance(item, Weight), leaves)
        names = sorted((name, leaf.transposed) for leaf in leaves for name in leaf.parts)
        digests[kind] = hashlib.sha256(repr(names).encode()).hexdigest()[:6]
    assert digests.items() >= PINNED.items()


def test_nothing_is_overwritten_or_left_half_made(tmp_path, monkeypatch, capsys):
    source, out = save_llama(tmp_path / "model"), tmp_path / "out"
    command = ["quantize", str(source), "--precision", "int16", "--out"]
    before = {path: path.read_bytes() for path in source.iterdir()}
    for place in (source, source / "config.json"):
        assert run([*command, str(place)]) == 1 and "not an empty folder" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in source.iterdir()}

    out.mkdir()
    monkeypatch.chdir(out)
    assert run([*command, "."]) == 1 and "a new folder inside it" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path)

    def arrive(folder):
        (out / "mine").touch()
        return []

    monkeypatch.setattr(folders, "settings_files", arrive)
    assert run([*command, str(out)]) == 1
    assert (sorted(os.listdir(tmp_path)), os.listdir(out)) == (["model", "out"], ["mine"])


def test_int4_is_counted_at_its_own_size_and_is_no_reference(tmp_path, monkeypatch, capsys):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    assert run(["eval", str(tmp_path), "--text", __file__]) == 1
    assert "give the original model" in capsys.readouterr().err
    edit_config(tmp_path, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    monkeypatch.setattr(memory, "available_memory", lambda: 1 << 30)
    with pytest.raises(tw.ModelError, match=r"needs 3\.1 GiB"):  # for 5.6 billion weights
        tw.load(tmp_path)


def test_a_filled_cache_needs_no_writing_and_repacks_elsewhere(tmp_path, monkeypatch):
    source, cache = save_llama(tmp_path / "model", num_hidden_layers=1), tmp_path / "cache"
    main = "import sys; from tilewright.cli import main; main()"
    run_python(main, "cache", "fill", source, "--precision", "int8", TILEWRIGHT_CACHE=cache)
    filled = sorted(os.listdir(cache))
    script = """
        import sys, tilewright as tw
        stages = set()
        model = tw.load(sys.argv[1], "int8", progress=lambda stage, *_: stages.add(stage))
        model.generate([1, 2], max_new_tokens=3, logprobs=2)
        print(*sorted(stages))
    """
    assert run_python(script, source, TILEWRIGHT_CACHE=cache) == ""
    assert sorted(os.listdir(cache)) == filled
    stages = run_python(script, source, TILEWRIGHT_CACHE=cache, TILEWRIGHT_ISA="portable")
    assert stages == "Packing Saving"

    monkeypatch.setattr(store, "write", lambda *_: False)
    assert run(["cache", "fill", str(source), "--precision", "int16"]) == 1
