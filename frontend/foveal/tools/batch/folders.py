"""List the files that a question is asked of."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.errors import BatchError

_CLUTTER = ("desktop.ini", "thumbs.db", "__macosx")  # system files, skipped like the hidden ones


class InputFile(NamedTuple):
    path: Path
    name: str  # as the output has it
    stamp: str  # it changes when the file does


def list_files(inputs: Sequence[Path], excluded: Collection[Path]) -> list[InputFile]:
    """List each file once, in a file manager's order. An unreadable one is listed, and fails later."""
    for path in inputs:
        if not os.path.lexists(path):
            raise BatchError(f"there is no file or folder {path}")
    seen = {os.path.realpath(path) for path in excluded}
    files = [
        InputFile(file, _name_of(file), _stamp_of(file)) for path in inputs for file in _walk(path, seen)
    ]
    if not files:
        raise BatchError(f"there are no files in {', '.join(map(str, inputs))}")
    return files


def _walk(path: Path, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(path)) in seen:
        return
    seen.add(real)
    try:
        names = os.listdir(path)
    except OSError:
        yield path
        return
    for name in sorted(names, key=_in_order):
        if not (name.startswith(".") or name.lower() in _CLUTTER):
            yield from _walk(path / name, seen)


def _in_order(name: str) -> tuple[str, str]:
    """Put "scan 2" before "scan 10"."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name.casefold()), name


def _name_of(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _stamp_of(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"
