"""Older Llama tokenizers, whose spaces transformers places by tokenizer_config.json."""

import json

import pytest
import tokenizers
from tokenizers import normalizers
from transformers import AutoTokenizer

from tilewright.api.text import Tokenizer


@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]
)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "ministral", "mixtral"])
def test_ids_match_transformers(tmp_path, settings, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    saved = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    saved.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    saved.add_special_tokens(pieces[:3])
    path = tmp_path / "tokenizer.json"
    saved.save(str(path))
    config = {"tokenizer_class": "LlamaTokenizer", **settings}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = AutoTokenizer.from_pretrained(tmp_path)

    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
    )  # as Windows saves it
    for text in ("a</s>b", " a", "a b</s> a"):
        ids = Tokenizer(path).encode(text, max_context=99, add_special_tokens=False)
        assert ids == expected.encode(text, add_special_tokens=False)
