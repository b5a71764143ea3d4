"""Read a Python caller's arguments like a request's fields. Unknown ones give Python warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from foveal.server.reading.fields import Reader


@contextmanager
def reading() -> Iterator[Reader]:
    reader = Reader()
    yield reader
    for message in dict.fromkeys(reader.warnings or ()):
        warnings.warn(message, stacklevel=_levels_to_the_caller())


def _levels_to_the_caller() -> int:
    levels, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("foveal", "contextlib"):
        levels, frame = levels + 1, frame.f_back
    return levels


def plain(value: Any) -> Any:
    """Convert numpy's and torch's numbers and arrays to Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value
