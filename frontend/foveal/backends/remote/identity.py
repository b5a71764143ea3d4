"""Tell whether a worker serves the frontend's model, from what it says of itself."""

import re

from msgspec import Struct

from foveal.errors import quoted
from foveal.models.checkpoint import ModelInfo

_IN_THE_HUB_CACHE = re.compile(r"models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+$")


class Description(Struct, frozen=True, kw_only=True):
    """What a worker does not state is empty or 0."""

    names: tuple[str, ...]  # the model's path, and the name that it is served by
    context: int
    model_type: str = ""
    vocab_size: int = 0


def mismatch(theirs: Description, folder: str, ours: ModelInfo) -> str | None:
    """Two sizes or two tunings of one model can differ only in name, so the name counts too."""
    if theirs.model_type not in ("", ours.model_type):
        return f"its model's type is {quoted(theirs.model_type)}, not {ours.model_type}"
    if theirs.vocab_size not in (0, ours.vocab_size):
        return f"its model has {theirs.vocab_size} token ids, not {ours.vocab_size}"
    name, names = short_name(folder), [short_name(own) for own in theirs.names if own]
    if names and name.casefold() not in map(str.casefold, names):
        return (
            f"it serves {quoted(names[0])}, not {quoted(name)}; if they are one model, give the worker "
            f"--served-model-name {quoted(name)}, or give both folders one name"
        )
    return None


def short_name(path: str) -> str:
    """Without its owner or its parent folders, which differ from machine to machine."""
    path = path.rstrip("/")
    return found[1] if (found := _IN_THE_HUB_CACHE.search(path)) else path.rpartition("/")[2]
