"""Which files of a checkpoint hold its weights, as transformers finds them."""

import json
from pathlib import Path, PurePosixPath

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_names(folder: Path) -> list[str]:
    """Within the folder, whether or not they are there. Raises `ValueError`."""
    try:
        stated = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
        name = stated or (INDEX if (folder / INDEX).exists() and not (folder / SINGLE).exists() else SINGLE)
        is_index = name.endswith(".json")
        names = (
            sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))
            if is_index
            else [name]
        )
        outside = [own for own in names if own.startswith("/") or ".." in PurePosixPath(own).parts]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read the list of the weights in {folder}: {error!r}") from error
    if outside:
        raise ValueError(
            f"the list of the weights in {folder} names {outside[0]}, which is outside that folder"
        )
    return names


def weight_files(folder: Path) -> list[Path]:
    """Raises `ValueError`."""
    if (names := weight_names(folder)) == [SINGLE] and not (folder / SINGLE).exists():
        raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}; Foveal reads only safetensors")
    return [folder / name for name in names]
