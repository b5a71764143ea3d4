"""Lock and replace a batch's output file."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from foveal.errors import BatchError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"cannot write {path}: {error.strerror}") from error


def lock(file: BinaryIO, output: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise BatchError(f"another run is writing {output}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a new file, which takes the place of this one at once when the block ends."""
    path = path.resolve()
    with writing(path), tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        with (new := Path(folder, path.name)).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
