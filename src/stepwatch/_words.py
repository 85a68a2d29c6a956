"""Numbers and text as a reader wants them."""

from __future__ import annotations

from collections.abc import Sequence


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, unit, scale in ((7200, "h", 3600), (180, "min", 60), (0.9995, "s", 1), (0.9995e-3, "ms", 1e-3)):
        if abs(seconds) >= limit:
            return f"{_digits(seconds / scale)} {unit}"
    return f"{_digits(seconds * 1e6)} µs" if seconds else "0 s"


def size(count: float | None) -> str:
    if count is None:
        return "-"
    unit, scale = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if abs(count) >= pair[1] or pair[1] == 1
    )
    return f"{_digits(count / scale)} {unit}"


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.0095 else f"{share:.0%}"


def count(number: float, noun: str, plural: str | None = None) -> str:
    return f"{round(number):,} {noun if round(number) == 1 else plural or noun + 's'}"


def listing(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def printable(text: str) -> str:
    """One line that cannot steer a terminal. Control characters are written as Python writes them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:.1f}"
