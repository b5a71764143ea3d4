"""Turn a model's name into a folder on this machine."""

import json
import logging
import os
from pathlib import Path

from foveal.errors import StartError
from foveal.families import FAMILIES

logger = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_NEEDED = [*SMALL_FILES, "model*.safetensors"]


def find_model(model: str) -> Path:
    """A folder is used as it is. A hub name is downloaded, with progress on standard error."""
    if os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder).resolve()
    from huggingface_hub import hf_hub_download, snapshot_download  # a folder needs no such slow import

    logger.info("looking for %s on the Hugging Face hub and in its cache", model)
    try:
        # An architecture that cannot run is refused before its gigabytes are fetched.
        read_model_type(Path(hf_hub_download(model, "config.json")).parent)
        return Path(snapshot_download(model, allow_patterns=_NEEDED, ignore_patterns="*/*"))
    except StartError:
        raise
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise StartError(f"{model} is not a folder, and the hub did not give it: {error}") from error


def read_model_type(folder: Path) -> str:
    """The checkpoint's `model_type`, which must be one that Foveal serves."""
    try:
        model_type = str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartError(f"{folder} has no config.json with a model_type: {error}") from error
    if model_type not in FAMILIES:
        raise StartError(f"model type {model_type} cannot be served; these can: {', '.join(FAMILIES)}")
    return model_type
