"""Figures as people read them, to about three digits, and names as a terminal can show them."""

import math


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def amount(value: float, unit: str = "") -> str:
    """Such as "1.25 GB/s"."""
    power = min(int(math.log10(value * 1.0005) // 3), 5) if value >= 1 else 0
    return f"{digits(value / 1000**power)} {' kMGTP'[power].strip()}{unit}".rstrip()


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds * 1.0005 >= size:
            return f"{digits(seconds / size)} {unit}"
    return f"{digits(seconds * 1e9)} ns"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """A terminal would obey the control characters in a name."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
