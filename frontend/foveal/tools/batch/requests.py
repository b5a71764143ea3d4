"""Read the input file. It is read twice, a line at a time, so a large file needs little memory."""

import io
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

import msgspec
from msgspec import Struct

from foveal.errors import BatchError, quoted
from foveal_shared.keys import digest

ID_PREFIX = "batch_req_"


class Request(NamedTuple):
    """One line. Its id hashes its text and the model, so editing other lines leaves its result valid."""

    id: str
    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None


class _Named(Struct):
    custom_id: str


class _Line(_Named):
    url: str
    body: msgspec.Raw
    method: str | None = None


class Requests:
    def __init__(self, file: TextIO, model: str) -> None:
        self.stat = os.fstat(file.fileno())
        self._file, self._model = file, os.fsencode(model)
        self.ids = [request_id for request_id, _, _ in self._lines()]

    def __iter__(self) -> Iterator[Request]:
        first_lines: dict[str, int] = {}
        for request_id, number, data in self._lines():
            request = Request(request_id, number)
            try:
                custom_id = msgspec.json.decode(data, type=_Named).custom_id
                request = request._replace(custom_id=custom_id)
                line = msgspec.json.decode(data, type=_Line)
                if (first := first_lines.setdefault(custom_id, number)) != number:
                    raise ValueError(f"custom_id {quoted(custom_id)} is that of line {first}")
                if (line.method or "POST").upper() != "POST":
                    raise ValueError(f"method is {quoted(line.method)}, but must be POST")
                yield request._replace(url=line.url, body=bytes(line.body))
            except UnicodeError:
                yield request._replace(problem="it is not UTF-8 text")
            except (ValueError, RecursionError) as error:
                yield request._replace(problem=str(error))

    def _lines(self) -> Iterator[tuple[str, int, bytes]]:
        self._file.seek(0)
        repeats: Counter[bytes] = Counter()
        for number, line in enumerate(self._file, 1):
            # Concatenated files may have a byte order mark in the middle.
            if data := line.strip("\ufeff \t\n").encode(errors="surrogateescape"):
                repeats[key := digest(self._model, data)] += 1
                yield ID_PREFIX + digest(key, b"%d" % repeats[key])[:16].hex(), number, data


@contextmanager
def open_requests(path: Path, model: str) -> Iterator[Requests]:
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            encoding = json.detect_encoding(file.read(4))
            requests = Requests(io.TextIOWrapper(file, encoding, errors="surrogateescape"), model)
        except (OSError, UnicodeError) as error:
            raise BatchError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
        yield requests
