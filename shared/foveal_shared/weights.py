"""Which files of a checkpoint hold its weights, as transformers finds them, or as a GGUF index lists them."""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
GGUF_INDEX = "gguf_tensors.json"  # the frontend writes it, in the folder that it makes for GGUF files


class GgufTensor(NamedTuple):
    file: str
    offset: int
    size: int  # in bytes
    kind: str  # the name of its type
    shape: tuple[int, ...]  # in torch's order


def gguf_index(folder: Path) -> dict[str, GgufTensor]:
    return msgspec.json.decode((folder / GGUF_INDEX).read_bytes(), type=dict[str, GgufTensor])


def weight_names(folder: Path) -> list[str]:
    """The weight files' paths relative to the folder, whether or not they exist. Raises `ValueError`."""
    try:
        if (folder / GGUF_INDEX).exists():
            return sorted({tensor.file for tensor in gguf_index(folder).values()})
        stated = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
        name = stated or (INDEX if (folder / INDEX).exists() and not (folder / SINGLE).exists() else SINGLE)
        is_index = name.endswith(".json")
        names = (
            sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))
            if is_index
            else [name]
        )
        outside = [path for path in names if path.startswith("/") or ".." in PurePosixPath(path).parts]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read the list of the weights in {folder}: {error!r}") from error
    if outside:
        raise ValueError(
            f"the list of the weights in {folder} names {outside[0]}, which is outside that folder"
        )
    return names


def weight_files(folder: Path) -> list[Path]:
    """The weight files' full paths. Raises `ValueError` if the checkpoint has no safetensors."""
    if (names := weight_names(folder)) == [SINGLE] and not (folder / SINGLE).exists():
        raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}; Foveal reads only safetensors and GGUF")
    return [folder / name for name in names]
