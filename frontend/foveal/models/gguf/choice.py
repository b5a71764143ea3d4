"""Choose a model's files among those of a folder or a repository, by their names."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import PurePath

from foveal.errors import StartError
from foveal.models.gguf.header import PART

_USUAL = "Q4_K_M"
_TYPE = re.compile(
    r"(?i)(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?F(?:16|32)|MXFP4\w*))(?![a-z0-9])"
)
_TOWER_TYPES = ("BF16", "F16", "F32", "Q8_0")  # the first three are as good, and the first two smaller


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not PurePath(name).name.startswith(".")


def choose_model(names: Iterable[str], tag: str | None, place: str) -> list[str]:
    """The parts of the one model that `tag` names: by its type, such as Q4_K_M, or by its file's name."""
    models: dict[str, list[str]] = {}
    for name in sorted(filter(is_gguf, names)):
        if not _is_tower(name) and not re.search(r"(?i)imatrix\.gguf$|^mtp-", PurePath(name).name):
            models.setdefault(PART.sub("", name), []).append(name)
    if not models:
        raise StartError(f"{place} has no GGUF file of a model")
    wanted = (tag or _USUAL).upper()
    found = [name for name in models if wanted in (_type_of(name), PurePath(name).name.upper())]
    found = found or [name for name in models if _type_of(name) == f"UD-{wanted}"]
    if len(found) == 1 or (not tag and len(models) == 1):
        return models[(found or [*models])[0]]
    types = [_type_of(name) for name in models]
    choices = (
        types if all(types) and len({*types}) == len(types) else [PurePath(name).name for name in models]
    )
    cause = f"no model in {tag}" if tag and not found else "several models"
    raise StartError(f"{place} has {cause}; add a colon and one of {', '.join(choices)}")


def towers_for(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files, with the likeliest one for the model first."""

    def rank(name: str) -> tuple[float, int]:
        kind = _type_of(name)
        return -likeness(model, name), (*_TOWER_TYPES, kind).index(kind)

    return sorted((name for name in names if is_gguf(name) and _is_tower(name)), key=rank)


def likeness(model: str, tower: str) -> float:
    """How alike two files' names are, apart from their types. It is 1 for the same name."""
    first, second = (
        re.sub(r"mmproj|gguf|[\W_]", "", _TYPE.sub("", PART.sub("", name)).lower()) for name in (model, tower)
    )
    return SequenceMatcher(None, first, second).ratio()


def _is_tower(name: str) -> bool:
    return "mmproj" in PurePath(name).name.lower()


def _type_of(name: str) -> str:
    found = _TYPE.findall(PART.sub("", PurePath(name).name))
    return found[-1].upper() if found else ""
