import pytest
from fake_model import SMOL_VOCABULARY, sentencepiece_folder, smol_folder, smol_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.api.text import Detokenizer, StopFilter, Tokenizer
from tilewright.errors import InputError, ModelError

seeded = settings(derandomize=True, deadline=None)
texts = st.text("ab \né語🦙\ufffd", max_size=12)


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(smol_folder() / "tokenizer.json")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    return sentencepiece_folder(folder), Tokenizer(folder / "tokenizer.json")


def pieces(tokenizer, preceding, tokens):
    detokenizer = Detokenizer(tokenizer, preceding)
    return [*map(detokenizer.push, tokens), detokenizer.rest()]


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, SMOL_VOCABULARY + 9), max_size=30))
def test_any_byte_level_tokens_decode_as_they_do_together(smol, tokens):
    assert "".join(pieces(smol, [100, 1000], tokens)) == smol_tokenizer().decode(tokens)


@seeded
@given(texts.filter(lambda text: text and text[-1] != "\ufffd"), texts)
def test_sentencepiece_continuations_keep_their_spaces(sentencepiece, prompt, rest):
    reference, tokenizer = sentencepiece
    preceding, whole = reference.encode(prompt).ids, reference.encode(prompt + rest).ids
    tokens = whole[len(preceding) :]
    expected = reference.decode(preceding + tokens).removeprefix(prompt)
    assert "".join(pieces(tokenizer, preceding, tokens)) == expected


def test_a_special_token_does_not_swallow_the_next_space(sentencepiece):
    reference, tokenizer = sentencepiece
    tokens = [reference.token_to_id(piece) for piece in ("▁a", "</s>", "▁b")]
    assert "".join(pieces(tokenizer, [], tokens)) == "a b"


def test_a_character_comes_out_whole(smol):
    *partial, last, rest = pieces(smol, [], smol_tokenizer().encode("🦙").ids)
    assert (set(partial), last, rest) == ({""}, "🦙", "")


@pytest.mark.parametrize("piece", ["a", "\u00be"])  # a letter, and the stray UTF-8 byte 0xBE
def test_decoding_takes_linear_time(smol, monkeypatch, piece):
    tokens = [smol_tokenizer().token_to_id(piece)] * 500 + smol_tokenizer().encode("🦙").ids
    sizes, decode = [], smol.decode
    monkeypatch.setattr(smol, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert "".join(pieces(smol, [], tokens)) == smol_tokenizer().decode(tokens)
    assert max(sizes) < 40


@seeded
@given(st.lists(st.text("abc", max_size=4)), st.text("abc", min_size=1, max_size=5))
def test_text_passes_up_to_the_stop_string(parts, stop):
    stop_filter, sent = StopFilter([stop, "never"]), ""
    for part in parts:
        if not stop_filter.stopped:
            sent += stop_filter.push(part)
            assert stop.startswith(stop_filter.held)
    before, found, _ = "".join(parts).partition(stop)
    assert (sent + stop_filter.held, stop_filter.stopped) == (before, bool(found))


def test_a_huge_text_is_refused_from_its_beginning_alone(smol):
    with pytest.raises(InputError, match=r"over \d{3,4} tokens, but the context holds 100"):
        smol.encode("word " * 10**7, max_context=100, add_special_tokens=True)


def test_a_long_text_of_few_tokens_is_encoded_whole(smol):
    text = "-" * 3000
    ids = smol.encode(text, max_context=100, add_special_tokens=True)
    assert ids == smol_tokenizer().encode(text).ids


def test_truncation_saved_in_the_file_is_ignored(tmp_path):
    reference = sentencepiece_folder(tmp_path)
    reference.enable_truncation(2)
    reference.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert len(tokenizer.encode("a b a b", max_context=100, add_special_tokens=True)) == 5


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ModelError, match=r"tokenizer\.json is damaged"):
        Tokenizer(tmp_path / "tokenizer.json")
