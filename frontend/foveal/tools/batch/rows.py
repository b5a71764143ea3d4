"""The answer about one picture, clip or page, as a row of CSV or a line of JSON."""

import codecs
import csv
import io
import re
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from foveal.inputs.calls.reader import parsed

_COLUMNS = ("file", "page", "answer", "error")
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[-=+@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class Row(Struct, frozen=True):
    file: str
    page: int | None
    answer: str | None
    error: str | None
    # For a later run: which file this is, its state, and how many rows it has in all.
    path: str
    stamp: str
    rows: int = 1


class JsonLines:
    ending, header = b"\n", b""

    def __init__(self, fields: Iterable[str]) -> None:
        """`fields` are the top-level ones of the answers' schema."""
        self._columns = {field: f"answer.{field}" if field in _COLUMNS else field for field in fields}

    def encode(self, row: Row) -> bytes:
        return msgspec.json.encode(self._values(row)) + self.ending

    def _values(self, row: Row) -> dict[str, object]:
        found = parsed(row.answer) if self._columns and row.answer else None
        fields = found if isinstance(found, dict) else {}
        ours = {column: getattr(row, column) for column in _COLUMNS}
        return ours | {column: fields.get(field) for field, column in self._columns.items()}


class Csv(JsonLines):
    ending = b"\r\n"  # no cell has it

    def __init__(self, fields: Iterable[str]) -> None:
        super().__init__(fields)
        # Without the mark, Excel reads the file in the system's own encoding.
        self.header = codecs.BOM_UTF8 + _line([*_COLUMNS, *self._columns.values()])

    def encode(self, row: Row) -> bytes:
        return _line(self._values(row).values())


def _line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: object) -> str:
    """Write a value, with an apostrophe before text that a spreadsheet would run as a formula."""
    text = value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
    text = re.sub("\r\n?", "\n", text)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
