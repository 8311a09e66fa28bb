"""Counts of bytes, as people write them."""

import re

from tilewright.errors import InputError

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?")


def parse_size(value: int | str) -> int:
    """The bytes in 1000, "512 MB" or "2GiB". A kB is 1,000 bytes and a KiB is 1,024."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise InputError(f"{value!r} is not a size: write bytes, or a unit as in 512MB or 2GiB")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
    whole, _, fraction = number.partition(".")
    # In integers, because 4.35 * 1000 is just under 4350 in floating point.
    return int(whole + fraction) * unit // int("1" + "0" * len(fraction))


def format_size(nbytes: int) -> str:
    """A size for a message, such as "256.6 MiB"."""
    if nbytes < 1024:
        return f"{nbytes} B"
    value = nbytes / 1024
    for unit in ("KiB", "MiB", "GiB"):
        if round(value, 1) < 1024:
            return f"{value:.1f} {unit}"
        value /= 1024
    return f"{value:.1f} TiB"
