"""Which files of a checkpoint hold its weights, as transformers finds them."""

import json
from pathlib import Path, PurePosixPath

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_names(folder: Path) -> list[str]:
    """The weight files' paths relative to the folder, whether or not they exist. Raises `ValueError`."""
    try:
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
        raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}; Foveal reads only safetensors")
    return [folder / name for name in names]
