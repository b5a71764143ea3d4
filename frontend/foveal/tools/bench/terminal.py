"""Text for a terminal: tables, and words from users and servers that must stay words."""

import re
import sys
import unicodedata
from collections.abc import Sequence


def printable(text: object) -> str:
    """Control characters, and bytes that were no UTF-8, are spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def without_login(text: str) -> str:
    """Reports are passed around, and a URL may hold a password."""
    return re.sub(r"[^\s/@]+:[^\s/]*@", "", text)


def warn(message: str) -> None:
    print(f"foveal: {printable(message)}", file=sys.stderr)


def figure(value: float | None) -> str:
    """At least three digits, and no exponent for a large one."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Sequence[str]], words: int) -> str:
    """The first `words` columns are set to the left, and the rest to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (row[index] + pad if index < words else pad + row[index] for index, pad in enumerate(pads))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
