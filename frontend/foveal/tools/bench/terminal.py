"""Format tables for a terminal, and escape text that comes from users and servers."""

import re
import sys
import unicodedata
from collections.abc import Sequence


def printable(text: object) -> str:
    """Escape control characters, and bytes that were not UTF-8."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def without_login(text: str) -> str:
    """Remove the user and password from URLs, because reports get shared."""
    return re.sub(r"[^\s/@]+:[^\s/]*@", "", text)


def warn(message: str) -> None:
    print(f"foveal: {printable(message)}", file=sys.stderr)


def figure(value: float | None) -> str:
    """Format a number with at least three digits, and without an exponent if it is large."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Sequence[str]], words: int) -> str:
    """Format a table. The first `words` columns are aligned left, and the rest right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (row[index] + pad if index < words else pad + row[index] for index, pad in enumerate(pads))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
