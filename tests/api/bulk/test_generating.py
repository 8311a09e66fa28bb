import numpy as np
import pytest
from fake_model import smol_copy, smol_model

from tilewright.api.bulk import generating as module
from tilewright.api.bulk.generating import generating
from tilewright.api.bulk.rows import Place, Row
from tilewright.api.prompting import Prompting
from tilewright.engine.scheduler import MAX_RUNNING
from tilewright.errors import InputError, ModelError

VOCABULARY, END, BROKEN = 200, 2, 199
OPTIONS = {"prompt_lookup_num_tokens": 0}


def counting_down(history):
    """The prompt [n] takes n - END steps."""
    logits = np.zeros(VOCABULARY, np.float32)
    logits[history[-1] - 1] = np.nan if history[-1] == BROKEN else 9
    return logits


@pytest.fixture
def fake():
    return smol_model(counting_down, vocabulary=VOCABULARY, page_count=1024)


def blocks(model, prompts, taken=None):
    def rows():
        for line, prompt in enumerate(prompts, 1):
            if taken is not None:
                taken.append(line)
            yield Row(line, Place(line), prompt)

    return generating(model, Prompting(), OPTIONS).results(rows())


def test_a_slow_row_idles_nobody_and_results_keep_their_order(fake):
    model, forward = fake
    prompts = [[22], *([3 + index % 5] for index in range(600))]
    results = [result for block in blocks(model, prompts) for result in block]
    assert [row.line for row, _ in results] == list(range(1, 602))
    for (first,), (_, fields) in zip(prompts, results, strict=True):
        assert fields["token_ids"] == list(range(first - 1, END - 1, -1))
    assert {len(batch.outputs) for batch in forward.batches[:-5]} == {MAX_RUNNING}


def test_reading_stays_within_a_window_of_writing(fake, monkeypatch):
    monkeypatch.setattr(module, "WINDOW_ROWS", 100)
    prompts, taken, written = [[30], *[[3]] * 150, *[""] * 250, [4]], [], []
    for block in blocks(fake[0], prompts, taken):
        assert len(taken) - len(written) <= 100
        written += [row.line for row, _ in block]
    assert written == list(range(1, 403))


def test_a_row_that_fails_takes_no_other_with_it(fake):
    prompts = [[5], [BROKEN], [3] * 256, "", 7, [999], [{"role": "user"}], [4]]
    first, *bad, last = [fields for block in blocks(fake[0], prompts) for _, fields in block]
    assert (first["token_ids"], last["token_ids"]) == ([4, 3, 2], [3, 2])
    causes = ["is nan", "holds 256", "is empty", "not int", "outside the vocabulary", "'content'"]
    for fields, cause in zip(bad, causes, strict=True):
        assert cause in fields["error"]
    assert fake[0].engine.pages_in_use == 0


def test_a_bad_option_stops_the_job_before_any_row(fake):
    with pytest.raises(InputError, match="logit_bias"):
        generating(fake[0], Prompting(), {"logit_bias": {999: 1}})


def test_a_row_holds_one_prompt(fake):
    for block in blocks(fake[0], [["a", "b"], [[3], [4]]]):
        assert all("one prompt, not a list" in fields["error"] for _, fields in block)


def templated(folder, template):
    smol_copy(
        folder,
        tokenizer_config={"chat_template": template},
        generation_config={"eos_token_id": END},
    )
    return smol_model(counting_down, folder, VOCABULARY)[0]


def test_a_row_that_breaks_the_template_is_only_a_bad_row(tmp_path):
    model = templated(
        tmp_path, "{% for c in messages[0].calls %}{{ c.function.name }}{% endfor %}!"
    )
    broken = [{"role": "user", "content": "", "calls": [{"name": "f"}]}]
    first, bad, last = [row.fields for block in blocks(model, ["a", broken, "b"]) for row in block]
    assert "the chat template failed" in bad["error"]
    assert first == last and first["finish_reason"] == "stop"


def test_only_a_broken_template_that_is_used_stops_the_job_before_any_row(tmp_path):
    generating(templated(tmp_path, "{{ raise_exception('no system message') }}"), Prompting(), {})
    generating(broken := templated(tmp_path, "{% if %}"), Prompting(raw=True), {})
    with pytest.raises(ModelError, match="the chat template failed"):
        generating(broken, Prompting(), {})
