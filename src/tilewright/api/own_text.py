"""The user's own text, to calibrate on or to be scored on."""

import os
from collections.abc import Sequence
from pathlib import Path

from tilewright.api.text import Tokenizer, check_unicode
from tilewright.errors import InputError
from tilewright.models.base import Decoder, Family

type Text = str | os.PathLike[str] | Sequence[str]

WINDOWS, WINDOW = 32, 128  # the most that is calibrated on, and each one's tokens
FEWEST_TOKENS = 512  # with fewer, channels look idle by accident
_CHARACTERS_EACH = 4  # about, for a token


def read_text(text: Text, name: str) -> str:
    """Of a list, each item is a line. Blank lines at the ends do not count."""
    if isinstance(text, os.PathLike):
        try:
            text = Path(text).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read {text}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{text} is not UTF-8: save it as UTF-8") from None
    lines = [text] if isinstance(text, str) else text
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) for line in lines):
        raise InputError(f"{name} must be a text, a list of texts, or a file's pathlib.Path")
    check_unicode(joined := "\n".join(lines).strip(), name)
    return joined


def windows(text: str, tokenizer: Tokenizer, count: int, tokens: int) -> list[list[int]]:
    """Up to `count` passages that do not overlap, spread evenly. Each has its special tokens."""
    count = max(min(count, len(text) // (_CHARACTERS_EACH * tokens)), 1)
    span = -(-len(text) // count)
    passages = [text[start * span : (start + 1) * span] for start in range(count)]
    return tokenizer.encode_whole(passages, tokens)


def calibration_ids(text: Text, family: Family, tokenizer: Tokenizer | None) -> list[list[int]]:
    """A decoder reads passages. Other models read whole texts, so each line is one."""
    if tokenizer is None:
        raise InputError("calibration needs a tokenizer, and this model has none")
    content, length = read_text(text, "calibration"), min(WINDOW, family.context)
    if isinstance(family, Decoder):
        texts = windows(content, tokenizer, WINDOWS * WINDOW // length, length)
    else:
        lines = [line.strip() for line in content.split("\n") if line.strip()]
        texts = tokenizer.encode_whole(lines[:: len(lines) // (4 * WINDOWS) + 1], length)
    texts = [ids for ids in texts if ids]
    if (tokens := sum(map(len, texts))) < FEWEST_TOKENS:
        hint = "; a file is given as a pathlib.Path" * isinstance(text, str)
        raise InputError(f"calibration has {tokens} tokens, but needs {FEWEST_TOKENS}{hint}")
    if (largest := max(map(max, texts))) >= family.vocabulary:
        raise InputError(f"calibration has token {largest}, which the model lacks")
    return texts
