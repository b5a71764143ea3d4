"""Write the answers as they come, and keep those of an earlier run.

A row does not say which question it answers, or in what state its file was. So a hidden journal lies beside
the output, with the question's hash and then each row.
"""

import codecs
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from foveal.errors import BatchError
from foveal.tools.batch.folders import InputFile
from foveal.tools.batch.output import lock, replacing, writing
from foveal.tools.batch.rows import JsonLines, Row


class Table:
    def __init__(
        self, path: Path, encoder: JsonLines, files: Sequence[InputFile], journal: BinaryIO | None
    ) -> None:
        """Without a `journal`, the output is a pipe or a device."""
        self._path, self._encoder, self._journal = path, encoder, journal
        self._files = {os.fsencode(os.path.realpath(file.path)).hex(): file for file in files}
        self._keys = {file: key for key, file in self._files.items()}
        self._rows: defaultdict[str, dict[int | None, Row]] = defaultdict(dict)

    @property
    def rows(self) -> list[Row]:
        """In the order of the input. Those of files that only an earlier run was given come last."""
        by_file = (self._rows[key] for key in {**self._files, **self._rows})
        return [rows[page] for rows in by_file for page in sorted(rows, key=lambda page: page or 0)]

    def has(self, file: InputFile, page: int | None) -> bool:
        return page in self._rows[self._keys[file]]

    def is_done(self, file: InputFile) -> bool:
        rows = self._rows[self._keys[file]]
        return any(row.rows == len(rows) for row in rows.values())

    def add(
        self, file: InputFile, page: int | None, answer: str | None, error: str | None, rows: int
    ) -> None:
        row = Row(file.name, page, answer, error, self._keys[file], file.stamp, rows)
        self._rows[row.path][page] = row
        with writing(self._path):
            if self._journal:
                self._journal.write(msgspec.json.encode(row) + b"\n")
                self._journal.flush()
            self._output.write(self._encoder.encode(row))
            self._output.flush()

    def resume(self, question: str) -> None:
        """Keep the earlier answers about unchanged files. An output with anything else is not touched."""
        assert self._journal is not None
        written = self._path.read_bytes() if self._path.exists() else b""
        self._journal.seek(0)
        *lines, _ = self._journal.read().split(b"\n")
        if len(lines) == 1 and written.startswith(codecs.BOM_UTF8) and written.count(b"\r\n") == 1:
            written = b""  # the header of a run that could not start
        lines = lines if written else [question.encode()]
        try:
            earlier = [msgspec.json.decode(line, type=Row) for line in lines[1:]]
        except ValueError:
            earlier = []
        known = {self._encoder.header, *map(self._encoder.encode, earlier)}
        *whole, last = written.split(self._encoder.ending)
        rows_are_known = all(row + self._encoder.ending in known for row in whole)
        is_ours = rows_are_known and any(row.startswith(last) for row in known)
        if lines[:1] != [question.encode()] or not is_ours:
            problem = "has the answers to another question, or has been changed"
            raise BatchError(f"{self._path} {problem}; choose another --output-file, or delete it")
        self._journal.truncate(sum(len(line) + 1 for line in lines) if written else 0)
        self._journal.write(b"" if written else question.encode() + b"\n")
        self._journal.flush()
        shown = set(whole)
        for row in earlier:
            file = self._files.get(row.path)
            is_shown = self._encoder.encode(row).removesuffix(self._encoder.ending) in shown
            if is_shown if file is None else row.stamp == file.stamp and not row.error:
                self._rows[row.path][row.page] = row
        self.sort()

    @contextmanager
    def appending(self) -> Iterator[None]:
        with writing(self._path):
            self._output = self._path.open("ab", buffering=0)
        with self._output:
            self._output.write(b"" if self._journal else self._encoder.header)
            yield

    def sort(self) -> None:
        if self._journal:
            with replacing(self._path) as file:
                file.writelines([self._encoder.header, *map(self._encoder.encode, self.rows)])


@contextmanager
def open_table(path: Path, encoder: JsonLines, files: Sequence[InputFile], question: str) -> Iterator[Table]:
    """`question` is a hash of all that decides an answer, apart from its file."""
    with ExitStack() as stack:
        with writing(path):
            journal = None
            if path.is_file() or not path.exists():
                journal = stack.enter_context(path.with_name(f".{path.name}.journal").open("a+b"))
                lock(journal, path)
            table = Table(path, encoder, files, journal)
            if journal:
                table.resume(question)
        with table.appending():
            yield table
        table.sort()
