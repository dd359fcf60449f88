"""Writes sizes as people do, and reads them."""

import re

_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def size_in_bytes(words: str) -> float | None:
    """Reads a size such as "40GB" or "1.5 GiB", and returns None for any other text."""
    if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B\s*", words.upper()):
        return float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""]
    return None


def size_in_words(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
