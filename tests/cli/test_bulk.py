"""The file commands on small real encoders and a fake decoder, against the Python methods."""

import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from berts import CONTEXT, edit_json, save_encoder
from fake_cli import loader, smol_checkpoint
from fake_model import SMOL_VOCABULARY, scrambled, smol_model

from tilewright import progress
from tilewright.api.bulk import encoding
from tilewright.api.load import load
from tilewright.cli.app import run
from tilewright.errors import TextError, TruncationWarning

LONG = "x " * CONTEXT


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    writer, _ = smol_model(scrambled(SMOL_VOCABULARY), page_count=512)
    writer.name = str(smol_checkpoint(root))
    tagger = save_encoder(root / "tagger", labels=3)
    edit_json(tagger / "config.json", architectures=["BertForTokenClassification"])
    return {
        "tagger": load(tagger),
        "embedder": load(save_encoder(root / "embedder")),
        "classifier": load(save_encoder(root / "classifier", labels=3)),
        "writer": writer,
    }


@pytest.fixture
def cli(models, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoding, "MAX_ROWS", 5)
    monkeypatch.setitem(sys.modules, "tilewright.api.load", loader(lambda name, **_: models[name]))

    def invoke(command, *lines):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        for name in ("in.txt", "in.jsonl"):
            (tmp_path / name).write_text(text)
        with open("in.txt") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            capfd.readouterr()
            status = run(command.split())
        out, err = capfd.readouterr()
        rows = [*map(json.loads, out.splitlines())]
        return SimpleNamespace(status=status, rows=rows, err=err.splitlines())

    return invoke


def test_embeddings_are_those_of_the_method_in_either_format(cli, models):
    texts = [f"text {number}" for number in range(11)] + [LONG]
    with pytest.warns(TruncationWarning):
        expected = models["embedder"].embed(texts, prompt="q:", truncate_dim=7)
    result = cli("embed embedder - --prompt q: --truncate-dim 7", "", *texts)
    assert (result.status, result.err[-1]) == (0, "[12 rows, 1 truncated]")
    assert np.array_equal(np.float32([row.pop("embedding") for row in result.rows]), expected)
    assert result.rows == [*({"line": n} for n in range(2, 13)), {"line": 13, "truncated": True}]

    assert cli("embed embedder in.txt --prompt q: --truncate-dim 7 --out v.NPY", *texts).status == 0
    assert np.array_equal(np.load("v.NPY", mmap_mode="r"), expected)


def test_bad_rows_are_reported_and_still_count_after_resuming(cli, models):
    values = [LONG, "a", LONG, 5, "b", "\ud800", LONG, "c"]
    lines = [{"id": f"r{index}", "text": value} for index, value in enumerate(values)]
    command = "embed embedder in.jsonl --no-truncate --out v.npy --resume"
    *errors, summary = (result := cli(command, *lines, "{oops")).err[1:]
    assert [error.split(":")[1] for error in errors] == [f" line {n}" for n in (1, 3, 4, 6, 7, 9)]
    assert (result.status, summary) == (1, '[9 rows, 6 bad, marked "error"]')
    assert np.array_equal(np.load("v.npy")[[1, 4, 7]], models["embedder"].embed(["a", "b", "c"]))
    with open("v.npy.rows.jsonl") as index:
        assert [json.loads(row).get("id") for row in index] == [*(r["id"] for r in lines), None]

    again = cli(command, *lines, "{oops")
    assert (again.status, again.err[1:]) == (1, [summary])
    assert "another --max-context" in cli(command + " --max-context 9", *lines, "{oops").err[-1]


@pytest.mark.parametrize("text", [LONG, 5, "\ud800"], ids=range(3))
def test_the_error_for_one_text_carries_its_index(models, text):
    with pytest.raises(TextError) as caught:
        models["embedder"].embed(["a", text], truncate=False)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.index, str(error)) == (1, f"text 1: {error.problem}")


def test_classify_gives_the_best_label_or_a_list(cli, models):
    texts, lines = ["a", ("b", "c")], [{"q": "a"}, {"q": ["b", "c"]}]
    best, lists = models["classifier"].classify(texts), models["classifier"].classify(texts, 2)
    rows = cli("classify classifier - --field q", *lines).rows
    assert rows == [{"line": 1} | best[0], {"line": 2} | best[1]]
    rows = cli("classify classifier - --field q --top-k 2", *lines).rows
    assert [row["labels"] for row in rows] == lists


def test_a_log_gets_the_share_of_the_input_that_is_done(cli, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    lines = cli("classify classifier in.txt", *["text"] * 10).err[:-1]
    assert lines == [f"Processing in.txt...{share}" for share in ("", " 51%", " 100%")]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--seed 3 --top-k 9 --logprobs 2", {"seed": 3, "top_k": 9, "logprobs": 2}),
        ("--num-beams 3 --num-return-sequences 2", {"num_beams": 3, "num_return_sequences": 2}),
    ],
)
def test_generate_takes_texts_messages_and_ids(cli, models, flags, options):
    model, options = models["writer"], options | {"max_new_tokens": 3}
    ours, own, user = (
        {"role": role, "content": content}
        for role, content in [("system", "S"), ("system", "Own"), ("user", "Hi")]
    )
    lines = [{"prompt": "Hi"}, {"messages": [user]}, {"messages": [own, user]}, {"prompt": [5, 6]}]
    result = cli(f"generate writer --input in.jsonl --system S --max-new-tokens 3 {flags}", *lines)
    expected = [model.chat([system, user], **options) for system in (ours, ours, own)]
    for row, generation in zip(
        result.rows, [*expected, model.generate([5, 6], **options)], strict=True
    ):
        texts = [each["text"] for each in (row, *row.get("alternatives", []))]
        assert texts == [each.text for each in generation.sequences]
        logprobs = [each["logprob"] for each in row.get("logprobs", [])]
        assert logprobs == [each.logprob for each in generation.logprobs or []]

    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    command = f"generate writer --input in.jsonl --system S --max-new-tokens 3 {flags}"
    good, bad = cli(command, {"messages": [parts]}, {"messages": [user, {"role": "user"}]}).rows
    assert good == result.rows[0] and bad["error"].startswith("message 1 must")

    (row,) = cli(f"generate writer --input - --raw --max-new-tokens 3 {flags}", "Hi").rows
    assert row["text"] == model.generate("Hi", **options).text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("embed writer in.txt --out o", "it supports generate"),
        ("classify embedder in.txt --out o", "it supports embed"),
        ("generate classifier --input in.txt --out o", "it supports classify"),
        ("generate classifier Hello", "it supports classify"),
        ("chat embedder", "does not support chat; it supports embed"),
        ("classify tagger in.txt --out o", "its head is for TokenClassification"),
        ("embed embedder in.txt --prompt-name nope --out o", "nope"),
        ("classify classifier in.txt --top-k 0 --out o", "top_k"),
        # These come before the model, which does not exist, is looked for.
        ("embed none absent.txt", "absent.txt"),
        ("embed none in.txt --resume", "needs --out"),
        ("embed none in.txt --out o --resume --overwrite", "not both"),
        ("embed none in.txt --out in.jsonl", "in.jsonl exists"),
        ("embed none in.txt --out no/o", "no folder"),
        ("embed none in.txt --out /dev/null", "not a regular file"),
        *[(f"embed none in.txt --out {out}", "names a folder") for out in (".", "new/", "new/.")],
        *[(f"embed none in.txt --out o.{kind}", "or .npy") for kind in ("csv", "pt", "jsonl.gz")],
        ("embed none in.txt --format lines --field a", "are for JSON Lines"),
        ("classify none in.txt --out o.npy", "cannot write .npy"),
        ("generate none Hello --input in.txt", "either PROMPT or --input"),
        ("generate none Hello --out o", "--out needs --input"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, tmp_path, command, cause):
    result = cli(command, "text")
    (line,) = result.err
    assert result.status and cause in line
    assert {path.name for path in tmp_path.iterdir()} == {"in.txt", "in.jsonl"}


@pytest.mark.parametrize("command", ["embed", "classify"])
def test_a_refusal_offers_only_commands(cli, command):
    assert cli(f"{command} writer in.txt", "text").err[0].endswith("it supports generate, chat")
