import io
import json
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from fake_cli import ANSWER, loader
from fake_model import answering, smol_copy, smol_model, smol_tokenizer

from tilewright.api.options import Options
from tilewright.cli.app import run
from tilewright.cli.arguments import GENERATING
from tilewright.errors import ModelError


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command on a fake model, and notes how it was loaded and what it was asked."""

    def invoke(*arguments, stdin="", folder=None):
        seen = SimpleNamespace(settings=None, forward=None)

        def load(name, progress, **settings):
            if name == "missing":
                raise ModelError("missing: no such model")
            progress("Preparing", 1, 2)
            progress("Preparing", 2, 2)
            seen.settings = settings
            context = settings.get("max_context", 256)
            model, seen.forward = smol_model(answering(ANSWER), folder, max_context=context)
            return model

        monkeypatch.setitem(sys.modules, "tilewright.api.load", loader(load))
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        seen.status = run(list(arguments))
        seen.out, seen.err = capsys.readouterr()
        batches = seen.forward.batches if seen.forward else []
        firsts = [batch.tokens.tolist() for batch in batches if batch.positions[0] == 0]
        seen.prompts = smol_tokenizer().decode_batch(firsts, skip_special_tokens=False)
        return seen

    return invoke


def test_generate_prints_only_the_answer_and_reports_the_rest_on_stderr(cli):
    result = cli("generate", "m", "Hello", "--system", "Be brief.")
    assert (result.status, result.out) == (0, ANSWER + "\n")
    progress, speed = result.err.splitlines()
    assert progress == "Preparing..."
    assert speed.endswith(" tokens/s]")
    assert result.prompts == [
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    ]


def test_raw_prompts_and_base_models_get_no_template(cli, tmp_path):
    assert cli("generate", "m", "-", "--raw", stdin="From a pipe").prompts == ["From a pipe"]
    base = smol_copy(tmp_path)
    result = cli("generate", "m", "Hello", "--max-context", "5", folder=base)
    assert result.prompts == ["Hello"]
    assert "the context of 5 tokens is full" in result.err
    assert "has no chat template" in cli("chat", "m", folder=base).err
    assert "has none" in cli("generate", "m", "Hello", "--system", "x", folder=base).err


def test_json_has_the_text_and_the_figures(cli):
    result = json.loads(cli("generate", "m", "Hello", "--json", "--stop", " :").out)
    assert (result["text"], result["finish_reason"]) == ("[bold]Hi[/bold]", "stop")
    assert result["tokens_per_second"] > 0


def test_options_reach_the_loader_and_the_sampler(cli):
    word = smol_tokenizer().token_to_id("word")
    result = cli(
        *f"generate m Hello --logit-bias {word}=99 --max-new-tokens 2".split(),
        *["--precision", "int8", "--kv-memory", "4096", "--max-context", "99"],
    )
    assert result.out == "wordword\n"
    expected = {"precision": "int8", "max_context": 99, "kv_memory": "4096"}
    assert result.settings == expected


def test_every_generation_option_has_a_flag():
    assert {option.name for option in GENERATING} == set(Options.__annotations__)


@pytest.mark.parametrize("command", [("generate", "m", "Hello"), ("chat", "m")])
def test_beams_are_printed_best_first(cli, command):
    flags = "--num-beams 2 --num-return-sequences 2 --early-stopping true --max-new-tokens 20"
    result = cli(*command, *flags.split(), stdin="Hello")
    best, other = result.out.split("\n", 1)
    assert (result.status, best) == (0, ANSWER)
    assert other not in ("", ANSWER + "\n")
    assert "[sequence 2]" in result.err


def test_json_has_log_probabilities(cli):
    result = json.loads(cli("generate", "m", "Hello", "--json", "--logprobs", "2").out)
    assert [each["token_id"] for each in result["logprobs"]] == result["token_ids"]
    assert {len(each["top"]) for each in result["logprobs"]} == {2}


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["missing", "Hello"], 1, "no such model"),
        (["m", ""], 1, "the prompt is empty"),
        (["m", "Hello", "--top-p", "2"], 1, "top_p must be"),
        (["m", "Hello", "--logit-bias", "x"], 1, "ID=BIAS"),
        (["m", "Hello", "--raw", "--system", "x"], 1, "--raw skips"),
        (["m", "Hello", "--logprobs", "1"], 1, "needs --json"),
        (["m", "Hello", "--top-k", "many"], 2, "--top-k"),
        (["m", "Hello", "--colour"], 2, "--colour"),
        (["m"], 2, "PROMPT"),
    ],
)
def test_mistakes_are_one_line_and_come_before_loading(cli, arguments, status, cause):
    result = cli("generate", *arguments)
    assert (result.status, result.out, result.settings) == (status, "", None)
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_chat_reads_a_pipe_and_remembers(cli):
    result = cli("chat", "m", stdin="first\n\nsecond")
    assert (result.status, result.out) == (0, f"{ANSWER}\n{ANSWER}\n")
    assert f"first<|im_end|>\n<|im_start|>assistant\n{ANSWER}<|im_end|>" in result.prompts[1]


def test_chat_drops_old_turns_with_a_notice(cli):
    result = cli("chat", "m", "--max-context", "100", stdin="first\nsecond\nthird\n")
    assert result.out == f"{ANSWER}\n" * 3
    assert result.err.count("dropped 1 old turn]") == 1
    assert "first" not in result.prompts[2]
    assert "second" in result.prompts[2]


def test_version_and_help(cli):
    assert cli("--version").out == f"tilewright {version('tilewright')}\n"
    assert "generate" in cli().out
