import random
import shutil

import pytest
from berts import MINI_LM, SST2, TEXTS, edit_json, save_encoder
from transformers import AutoTokenizer

from tilewright.api.chat import read_chat_template
from tilewright.api.text import Detokenizer, Tokenizer
from tilewright.errors import ModelError
from tilewright.models.checkpoint import Checkpoint

GPT2, ROBERTA, T5 = "openai-community/gpt2", "FacebookAI/roberta-base", "google-t5/t5-small"
FLAN_T5 = "google/flan-t5-small"


def assert_same_ids(folder):
    ours, theirs = Tokenizer.find(folder), AutoTokenizer.from_pretrained(folder)
    for limit in (400, 9):
        expected = theirs(TEXTS, truncation=True, max_length=limit).input_ids
        assert ours.encode_whole(TEXTS, limit) == expected


def copied(name, folder, *files):
    source = Checkpoint(name)
    source.fetch(files)
    for file in ("config.json", "tokenizer_config.json", *files):
        shutil.copyfile(source.folder / file, folder / file)
    return folder


@pytest.mark.parametrize(
    "name", [MINI_LM, SST2, "sentence-transformers/all-mpnet-base-v2", ROBERTA, GPT2, T5, FLAN_T5]
)
def test_ids_equal_auto_tokenizers(name):
    assert_same_ids(Checkpoint(name).folder)


@pytest.mark.parametrize("name", [GPT2, ROBERTA])
def test_a_bare_vocabulary_with_merges(name, tmp_path):
    assert_same_ids(copied(name, tmp_path, "vocab.json", "merges.txt"))
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(ModelError, match=r"cannot read .*merges.txt"):
        Tokenizer.find(tmp_path)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("added_tokens.json", {"<|user|>": 50257}),
        ("special_tokens_map.json", {"additional_special_tokens": ["<|user|>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"user_token": "<|user|>"}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"50257": {"content": "<|user|>"}}}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
    ],
)
def test_tokens_declared_beside_tokenizer_json(tmp_path, file, settings):
    edit_json(copied(GPT2, tmp_path, "tokenizer.json") / file, **settings)
    ours, theirs = Tokenizer.find(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.encode(text := "<|user|>user_token<|endoftext|>")
    assert ours.encode(text) == ids
    assert "".join(map(Detokenizer(ours, []).push, ids)) == theirs.decode(
        ids, skip_special_tokens=True
    )


def test_a_template_gets_the_special_tokens_of_the_class(tmp_path):
    (copied(GPT2, tmp_path) / "chat_template.jinja").write_text(
        "{{ messages[0].content + eos_token }}"
    )
    assert (
        read_chat_template(tmp_path).render([{"role": "user", "content": "Hi"}])
        == "Hi<|endoftext|>"
    )


def test_a_bare_vocabulary_of_another_class_is_not_guessed_at(tmp_path):
    copied(SST2, tmp_path, "vocab.txt")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    assert Tokenizer.find(tmp_path) is None


def test_a_bare_vocabulary_with_added_tokens(tmp_path):
    copied(SST2, tmp_path, "vocab.txt")
    edit_json(tmp_path / "added_tokens.json", ferr=30523, gulls=30522)
    assert {30522, 30523} < set(Tokenizer.find(tmp_path).encode_whole(TEXTS, 99)[0])
    assert_same_ids(tmp_path)
    (tmp_path / "vocab.txt").write_text("just\nwords\n")
    with pytest.raises(ModelError, match=r"vocab.txt lacks \[UNK\]"):
        Tokenizer.find(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", {"truncation_side": "left"}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {"add_prefix_space": False}),
    ],
)
def test_tokenizer_config_overrules_tokenizer_json(family, settings, tmp_path):
    before = Tokenizer.find(save_encoder(tmp_path, family)).encode_whole(TEXTS, 40)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert Tokenizer.find(tmp_path).encode_whole(TEXTS, 40) != before
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("name", [GPT2, T5, FLAN_T5])
def test_streamed_text_equals_transformers_decoding(name):
    folder = Checkpoint(name).folder
    ours, theirs = Tokenizer.find(folder), AutoTokenizer.from_pretrained(folder)
    spaces = ["▁", "▁'", "▁n", "Ġ", "Ġ'", "Ġn", "<pad>", "</s>", "<extra_id_0>", "<|endoftext|>"]
    tricky = theirs.convert_tokens_to_ids([*spaces, *"'.,?!ntsmvre", "ve", "re", "▁the"])
    draw = random.Random(0)
    outputs = theirs(TEXTS).input_ids
    outputs += [draw.choices(tricky, k=12) for _ in range(1000)]
    outputs += [draw.choices(range(len(theirs)), k=12) for _ in range(100)]
    for ids in outputs:
        stream = Detokenizer(ours, [])
        text = "".join(map(stream.push, ids)) + stream.rest()
        assert text == theirs.decode(ids, skip_special_tokens=True)
