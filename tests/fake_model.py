"""A stand-in for a transformer, for testing everything above the forward function."""

import json
import shutil
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import huggingface_hub.utils
import numpy as np
import tokenizers

from tilewright.api.generating import TextSettings
from tilewright.api.model import Model
from tilewright.engine.engine import Engine

Rule = Callable[[list[int]], np.ndarray]
"""The logits that follow a history of tokens."""

SMOL_VOCABULARY = 49152
SMOL_END = 2


class FakeForward:
    """Stores tokens in pages, as a model stores keys, and works only from what it reads back.

    Like a key, what is stored depends on all earlier tokens, so a slot from another history shows.
    An encoder-decoder's rule is given the source followed by the decoder's tokens.
    """

    def __init__(self, rule: Rule, vocabulary: int, page_count: int, page_size: int):
        self.rule = rule
        self.vocabulary = vocabulary
        self.pages = np.full((page_count, page_size, 2), -1)  # a token, and its history's checksum
        self.batches, self.encoded, self.copies = [], [], []
        self.before_step = lambda batch: None

    def __call__(self, batch, cross=None):
        self.batches.append(batch)
        self.before_step(batch)
        self._write(batch)
        logits = np.empty((len(batch.outputs), self.vocabulary), np.float32)
        for index, row in enumerate(batch.outputs):
            history = self._read(batch.page_table[batch.sequences[row]], batch.positions[row])
            if cross:
                assert all(array.dtype == np.int32 for array in cross)
                history[:0] = self._read(cross.page_table[cross.sources[row]], cross.lasts[row])
            logits[index] = self.rule(history)
        return logits

    def encode(self, batch):
        self.encoded.append(batch)
        assert not len(batch.outputs)
        assert np.sum(batch.positions == 0) == len(batch.page_table)
        self._write(batch)

    def copy(self, source, target, start, stop):
        self.copies.append((source, target, start, stop))
        assert source != target and 0 <= start < stop < self.pages.shape[1]
        self.pages[target, start:stop] = self.pages[source, start:stop]

    def _write(self, batch):
        size = self.pages.shape[1]
        assert all(array.dtype == np.int32 for array in batch)
        assert batch.page_table.shape[1] == batch.positions.max() // size + 1
        assert np.all(np.diff(batch.sequences) >= 0)
        assert np.all((np.diff(batch.positions) == 1) | (np.diff(batch.sequences) > 0))
        for token, position, sequence in zip(*[array.tolist() for array in batch[:3]], strict=True):
            table = batch.page_table[sequence]
            before = self.pages[table[(position - 1) // size], (position - 1) % size, 1]
            checksum = _checksum(int(before) if position else 0, token)
            self.pages[table[position // size], position % size] = token, checksum

    def _read(self, table, last):
        tokens, checksums = self.pages[table].reshape(-1, 2)[: last + 1].T
        assert np.array_equal(checksums, _checksum(np.array([0, *checksums[:-1]]), tokens))
        return tokens.tolist()


def _checksum(before, token):
    return (before * 1_000_003 + token + 1) % (2**31 - 1)


def scrambled(vocabulary: int) -> Rule:
    """Random logits that change with any token of the history."""

    def rule(history):
        generator = np.random.default_rng(zlib.crc32(np.array(history).tobytes()))
        return generator.standard_normal(vocabulary, np.float32)

    return rule


def forgetful(rule: Rule) -> Rule:
    """Sees only the last token, so greedy text soon loops and drafts hit."""
    return lambda history: rule(history[-1:])


def reciting(tokens: list[int], vocabulary: int, start: Callable[[list[int]], int]) -> Rule:
    """Says `tokens` over and over, beginning at position `start(history)`."""

    def rule(history):
        logits = np.zeros(vocabulary, np.float32)
        logits[tokens[(len(history) - start(history)) % len(tokens)]] = 30
        return logits

    return rule


def greedy(rule: Rule, prompt: list[int], count: int) -> list[int]:
    """What the engine must give, worked out with no pages and no batching."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(rule(tokens).argmax()))
    return tokens[len(prompt) :]


def outcome(request):
    """The new tokens, the score and the log-probabilities of each of a request's sequences."""
    assert request.error is None
    return [
        (one.tokens[one.prompt_length :], one.score, one.logprobs) for one in request.completions
    ]


def fake_engine(rule=None, *, vocabulary=50, page_count=64, page_size=4, max_context=256, **rest):
    forward = FakeForward(rule or scrambled(vocabulary), vocabulary, page_count, page_size)
    engine = Engine(
        forward,
        vocabulary=vocabulary,
        page_count=page_count,
        page_size=page_size,
        max_context=max_context,
        **rest,
    )
    return engine, forward


@cache
def smol_folder() -> Path:
    """The tokenizer and settings of a real chat model, without its weights."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with huggingface_hub.utils.disable_progress_bars():  # tests read standard error
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json"]))


@cache
def smol_tokenizer() -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))


def smol_copy(folder: Path, **files) -> Path:
    """That model's tokenizer in `folder`, beside JSON files given by name."""
    shutil.copy(smol_folder() / "tokenizer.json", folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def smol_model(rule=None, folder=None, vocabulary=SMOL_VOCABULARY, **settings):
    engine, forward = fake_engine(rule, vocabulary=vocabulary, **settings)
    return Model.generating(
        "fake", TextSettings.read(folder or smol_folder()), engine, None
    ), forward


def answering(text: str) -> Rule:
    """Answers every chat message with `text` and the end token."""

    def start(history):
        last_header = len(history) - 1 - history[::-1].index(1) if 1 in history else 0
        return last_header + len(smol_tokenizer().encode("<|im_start|>assistant\n").ids)

    return reciting([*smol_tokenizer().encode(text).ids, SMOL_END], SMOL_VOCABULARY, start)


def sentencepiece_folder(folder: Path) -> tokenizers.Tokenizer:
    """Write a tokenizer built like Llama 2's: a BOS, ▁ for spaces, and bytes as the fallback."""
    from tokenizers import decoders, models, normalizers, processors

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
