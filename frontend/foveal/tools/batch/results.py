"""Write the output file. Each result is appended as it comes, so an interrupted run can resume from it."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from foveal.errors import BatchError
from foveal.tools.batch.output import lock, replacing, writing
from foveal.tools.batch.requests import ID_PREFIX, Requests

_START = b'{"id":"' + ID_PREFIX.encode()


class Reply(Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Problem(Struct):
    code: str
    message: str


class Result(Struct):
    id: str
    custom_id: str | None
    response: Reply | None
    error: Problem | None


class Results:
    """An earlier run's answers are kept, its failures are retried, and an incomplete last line is dropped."""

    def __init__(self, file: BinaryIO, path: Path, requests: Requests) -> None:
        self.failed = 0
        self.first_failure: str | None = None
        self._file, self._path, self._ids = file, path, requests.ids
        self._offsets: dict[str, int] = {}
        self._is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        self._end = 0
        if self._is_regular:
            self._resume()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._offsets

    def add(self, result: Result) -> None:
        with writing(self._path):
            self._file.write(line := msgspec.json.encode(result) + b"\n")
            self._file.flush()
        self._offsets[result.id], self._end = self._end, self._end + len(line)
        if result.error:
            self.failed += 1
            self.first_failure = self.first_failure or result.error.message

    def finish(self) -> None:
        """Atomically replace the file with one result for each request, in the input's order."""
        if not self._is_regular:
            return
        if not all(request_id in self._offsets for request_id in self._ids):
            raise BatchError("the input changed during the run; run the command again")
        with replacing(self._path) as ordered:
            for request_id in self._ids:
                self._file.seek(self._offsets[request_id])
                ordered.write(self._file.readline())

    def _resume(self) -> None:
        lock(self._file, self._path)
        self._file.seek(0)
        wanted = set(self._ids)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._file.truncate(self._end)
                break
            result = _read(line)
            if line.strip() and not (result and (result.error or result.id in wanted)):
                raise BatchError(
                    f"line {number} of {self._path} is no result of this input and this model; "
                    "choose another --output-file, or delete that line or the file"
                )
            if result and not result.error:
                self._offsets[result.id] = self._end
            self._end += len(line)


def _read(line: bytes) -> Result | None:
    try:
        result = msgspec.json.decode(line, type=Result)
    except (ValueError, RecursionError):
        return None
    return result if result.id.startswith(ID_PREFIX) else None


@contextmanager
def open_results(path: Path, requests: Requests) -> Iterator[Results]:
    with ExitStack() as stack:
        with writing(path):
            file = path.open("a+b" if path.is_file() or not path.exists() else "ab")
            stack.callback(_close, file)
            if os.path.samestat(os.fstat(file.fileno()), requests.stat):
                raise BatchError(f"{path} is the input file; choose another --output-file")
            results = Results(file, path, requests)
        yield results


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # closing retries a write that has already failed and been reported
        file.close()
