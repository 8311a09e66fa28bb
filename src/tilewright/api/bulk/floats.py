"""Rows of float32 as JSON arrays. `json.dumps` would take half as long as a small encoder does."""

import numpy as np
from numpy.typing import NDArray

_LEAST_EXPONENT, _MOST_EXPONENT = -45, 38


def _words(texts: list[str]) -> NDArray[np.uint32]:
    return np.array(texts, "S4").view(np.uint32)


# A number is four words of four characters, such as ",-1." "2345" "6789" "e-02".
_OPENINGS = _words([f",{sign}{digit}." for sign in " -" for digit in range(10)])
_DIGITS = _words([f"{number:04}" for number in range(10_000)])
_ENDINGS = _words([f"e{power:+03}" for power in range(_LEAST_EXPONENT, _MOST_EXPONENT + 1)])
_SCALES = 10.0 ** (8 - np.arange(_LEAST_EXPONENT, _MOST_EXPONENT + 1))


def json_arrays(rows: NDArray[np.float32]) -> list[bytes]:
    """Each finite value gets nine significant digits, which read back as the same float32."""
    return [array for start in range(0, len(rows), 32) for array in _spell(rows[start:][:32])]


def _spell(rows: NDArray[np.float32]) -> list[bytes]:
    """For a few rows at a time, so that the temporaries stay in the cache."""
    sizes = np.abs(rows, dtype=np.float64)
    powers = np.floor(np.log10(np.where(sizes == 0, 1, sizes))).astype(np.intp) - _LEAST_EXPONENT
    digits = (sizes * _SCALES[powers]).round().clip(max=999_999_999).astype(np.uint32)
    first_five, last_four = np.divmod(digits, 10_000)
    first, middle_four = np.divmod(first_five, 10_000)
    words = (
        _OPENINGS.take(first + 10 * np.signbit(rows)),
        _DIGITS.take(middle_four),
        _DIGITS.take(last_four),
        _ENDINGS.take(powers),
    )
    return [b"[%b]" % row.tobytes()[1:] for row in np.stack(words, axis=-1)]
