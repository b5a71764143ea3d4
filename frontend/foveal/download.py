"""Turn a model's name into a folder on this machine."""

import logging
import os
from pathlib import Path

from foveal.errors import StartError
from foveal.families.choice import choose_family
from foveal.families.processing import Source

logger = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
CODE_FILES = "*.py"
_WEIGHTS = "model*.safetensors"


def find_model(model: str, trust_remote_code: bool = False, remote: bool = False) -> Path:
    """A folder is used as it is. A hub name is downloaded, with progress on standard error.

    For `remote` workers the weights are left out.
    """
    if os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder).resolve()
    from huggingface_hub import hf_hub_download, snapshot_download  # a folder needs no such slow import

    logger.info("looking for %s on the Hugging Face hub and in its cache", model)
    try:
        # An architecture that cannot run is refused before its gigabytes are fetched.
        folder = os.path.dirname(hf_hub_download(model, "config.json"))
        choose_family(Source(folder, trust_remote_code), remote)
        needed = [*SMALL_FILES, *([] if remote else [_WEIGHTS]), *([CODE_FILES] if trust_remote_code else [])]
        return Path(snapshot_download(model, allow_patterns=needed, ignore_patterns="*/*"))
    except StartError:
        raise
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise StartError(f"{model} is not a folder, and the hub did not give it: {error}") from error
