import subprocess
import sys

import numpy as np
import pytest
from fake_model import (
    SMOL_END,
    SMOL_VOCABULARY,
    greedy,
    reciting,
    sentencepiece_folder,
    smol_copy,
    smol_folder,
    smol_model,
    smol_tokenizer,
)

from tilewright.api.model import Generation
from tilewright.errors import InputError, ModelError


def saying(text):
    """A model that follows any prompt of one token with `text` and the end token."""
    tokens = [*smol_tokenizer().encode(text).ids, SMOL_END]
    return smol_model(reciting(tokens, SMOL_VOCABULARY, lambda history: 1))


@pytest.fixture(scope="module")
def fake():
    return smol_model()


def test_every_form_of_prompt_gives_the_same_generation(fake):
    model, forward = fake
    ids = smol_tokenizer().encode("Once upon").ids
    tokens = greedy(forward.rule, ids, 5)
    expected = Generation(smol_tokenizer().decode(tokens), tokens, "length", len(ids))
    forms = ["Once upon", ids, tuple(ids), np.array(ids), list(np.array(ids))]
    assert [model.generate(form, max_new_tokens=5) for form in forms] == [expected] * 5
    assert model.generate(forms, max_new_tokens=5) == [expected] * 5
    assert model.generate(np.array([ids, ids]), max_new_tokens=5) == [expected] * 2
    assert model.generate([]) == model.generate(iter([])) == []
    for form in ids, [ids]:
        np.testing.assert_array_equal(model.logits(np.array(form))[-1], forward.rule(ids))
    assert model.tokenizer.encode("Once upon") == ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        (None, {}, "not NoneType"),
        (b"hi", {}, "not bytes"),
        ([1.0], {}, "integers, not float"),
        ([SMOL_VOCABULARY], {}, "outside the vocabulary"),
        ("word " * 300, {}, "301 tokens, but the context holds 256"),
        ("a\ud800", {}, "not valid Unicode at character 1"),
        ([[0, 5]], {"attention_mask": [[0, 1]]}, "padding would be read as text"),
        ("hi", {"logit_bias": {-1: 1}}, "logit_bias has token id -1"),
        ("hi", {"eos_token_id": 10**6}, "eos_token_id has token id 1000000"),
    ],
    ids=range(10),
)
def test_bad_requests_are_refused_before_any_text_is_read(fake, prompt, options, message):
    for method in (fake[0].generate, fake[0].stream):
        with pytest.raises(InputError, match=message):
            method(prompt, **options)


@pytest.mark.parametrize("dtype", [str, object, np.dtypes.StringDType()])
@pytest.mark.parametrize("texts", [["a", "b"], []])
def test_an_array_of_texts_is_a_list_of_prompts(fake, texts, dtype):
    expected = fake[0].generate(texts, max_new_tokens=2)
    assert fake[0].generate(np.array(texts, dtype), max_new_tokens=2) == expected


def test_only_an_encoder_decoder_takes_special_tokens_alone_for_an_empty_text(tmp_path):
    sentencepiece_folder(tmp_path)
    model, _ = smol_model(folder=tmp_path, vocabulary=264, start_token=0)
    assert model.generate("", max_new_tokens=2) == model.generate([1], max_new_tokens=2)
    for refusing, _ in (smol_model(folder=tmp_path), smol_model(start_token=0)):
        with pytest.raises(InputError, match="the prompt is empty"):
            refusing.generate("")


def test_a_bad_prompt_in_a_list_is_named(fake):
    with pytest.raises(InputError, match="prompt 1: the prompt is empty"):
        fake[0].generate(["fine", ""])


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user"])
def test_a_stop_string_may_name_a_special_token(stop):
    model, _ = saying("Hello<|im_start|>user more")
    assert model.generate("a").text == "Hellouser more"
    assert model.generate("a", stop=stop).text == "Hello"


def test_any_of_several_end_tokens_stops_and_is_not_in_the_text(tmp_path):
    word = smol_tokenizer().token_to_id("word")
    folder = smol_copy(tmp_path, generation_config={"eos_token_id": [SMOL_END, word]})
    model, _ = smol_model(folder=folder)
    assert model.generate("a", logit_bias={word: 100}) == Generation("", [word], "stop", 1)
    ignored = model.generate("a", logit_bias={word: 100}, ignore_eos=True, max_new_tokens=2)
    assert (ignored.text, ignored.finish_reason) == ("wordword", "length")


def test_padded_vocabulary_rows_have_no_text_and_are_valid_input():
    padded = SMOL_VOCABULARY + 63
    model, _ = smol_model(vocabulary=padded + 1)
    result = model.generate("a", logit_bias={padded: 100}, max_new_tokens=2)
    assert (result.text, result.token_ids) == ("", [padded] * 2)
    assert model.generate(result.token_ids, max_new_tokens=1).prompt_tokens == 2


def test_no_part_of_a_stop_string_is_sent():
    model, forward = saying("one two three four five")
    stream = model.stream("a", stop=["absent", "wo three fo"])
    assert list(stream) == ["one", " t"]
    assert stream.generation.finish_reason == "stop"
    assert len(stream.generation.token_ids) == len(forward.batches) == 4
    assert stream.generation == model.generate("a", stop="wo three fo")


def test_a_partial_stop_string_is_flushed_at_the_end():
    model, _ = saying("one two three four")
    stream = model.stream("a", stop="wo three fo", max_new_tokens=3)
    assert list(stream) == ["one", " t", "wo three"]
    assert stream.generation.finish_reason == "length"


def test_a_stream_that_others_ran_ahead_still_ends_at_its_stop_string():
    model, _ = saying("one two three four five six")
    stream = model.stream("a", stop="three")
    assert next(stream) == "one"
    model.generate("b")
    assert stream.result() == model.generate("a", stop="three")


def test_streamed_pieces_join_to_the_generated_text(fake):
    options = {"temperature": 1.0, "seed": 5, "max_new_tokens": 40}
    stream = fake[0].stream("Hello", **options)
    assert stream.generation is None
    assert "".join(stream) == fake[0].generate("Hello", **options).text


def test_pages_are_freed_however_a_stream_ends():
    model, _ = saying("one two three")
    stream = model.stream("a")
    next(stream)
    assert model.engine.pages_in_use == 1
    del stream
    assert model.engine.pages_in_use == 0

    with model.stream("a") as stream:
        next(stream)
    assert model.engine.pages_in_use == 0
    with pytest.raises(InputError, match="closed before its end"):
        stream.result()

    stream = model.stream("a", stop="ne")
    assert (next(stream), model.engine.pages_in_use) == ("o", 0)


def test_a_stream_gives_its_text_and_then_its_failure():
    model, forward = saying("one two three")
    rule = forward.rule
    forward.rule = lambda history: rule(history) * (np.nan if len(history) == 3 else 1)
    stream = model.stream("a")
    assert [next(stream), next(stream)] == ["one", " two"]
    with pytest.raises(ModelError, match="is nan"):
        next(stream)


def test_a_folder_without_a_tokenizer_takes_ids(tmp_path):
    model, forward = smol_model(folder=tmp_path, vocabulary=50)
    expected = Generation("", greedy(forward.rule, [1, 2], 3), "length", 2)
    assert model.generate([1, 2], max_new_tokens=3) == expected
    with pytest.raises(InputError, match=r"no tokenizer\.json, so it takes only token ids"):
        model.generate("hi")
    with pytest.raises(InputError, match="stop strings"):
        model.generate([1], stop="x")


def test_plain_generation_imports_no_slow_library():
    script = """
import pathlib, sys, numpy
from tilewright.api.generating import TextSettings
from tilewright.api.model import Model
from tilewright.engine.engine import Engine
forward = lambda batch: numpy.ones((len(batch.outputs), 999), "float32")
engine = Engine(forward, vocabulary=999, page_count=1, page_size=8, max_context=8)
text = TextSettings.read(pathlib.Path(sys.argv[1]))
Model.generating("fake", text, engine, None).generate("a")
print(sys.modules.keys() & {"jinja2", "rich", "huggingface_hub", "click"})
"""
    output = subprocess.check_output([sys.executable, "-c", script, smol_folder()], text=True)
    assert output == "set()\n"
