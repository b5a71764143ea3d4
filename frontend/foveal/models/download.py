"""Find a model's folder, downloading it from the Hugging Face hub if needed."""

import difflib
import errno
import glob
import logging
import os
from pathlib import Path

from foveal.errors import StartError, quoted
from foveal.media.transforms.processor import ModelSource
from foveal.models.families.detect import choose_family
from foveal_shared.store.address import without_password
from foveal_shared.weights import SINGLE, weight_names

logger = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
CODE_FILES = "*.py"
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


def find_model(model: str, trust_remote_code: bool = False, remote: bool = False) -> Path:
    """Return a local folder as it is, or download a hub model. For `remote` workers, skip the weights."""
    if os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder).resolve()
    if os.path.exists(folder):
        raise StartError(
            f"{model} is a file; give the folder that holds config.json and the safetensors files"
        )
    from huggingface_hub import hf_hub_download, snapshot_download  # slow, and a folder needs neither

    logger.info("looking for %s on the Hugging Face hub and in its cache", model)
    try:
        # An architecture that cannot run is refused before its gigabytes are fetched.
        folder = os.path.dirname(hf_hub_download(model, "config.json"))
        choose_family(ModelSource(folder, trust_remote_code), remote)
        small = [*SMALL_FILES, *([CODE_FILES] if trust_remote_code else [])]
        snapshot = Path(snapshot_download(model, allow_patterns=small, ignore_patterns="*/*"))
        if remote:
            return snapshot
        choose_family(ModelSource(str(snapshot), trust_remote_code))  # only now can it see an adapter's file
        weights = [SINGLE, *map(glob.escape, _weight_names(snapshot))]
        return Path(snapshot_download(model, revision=snapshot.name, allow_patterns=weights))
    except StartError:
        raise
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise StartError(f"{model} is not a folder, and {_explain(model, error)}") from error


def _weight_names(folder: Path) -> list[str]:
    try:
        return weight_names(folder)
    except ValueError as error:
        raise StartError(str(error)) from error


def _explain(model: str, error: Exception) -> str:
    """Say why a download failed, and what to do about it."""
    from huggingface_hub import constants, errors

    hub, cache = without_password(constants.ENDPOINT), constants.HF_HUB_CACHE
    if isinstance(error, errors.HFValidationError):
        return "is no hub name either; check the path, or write the name as OWNER/MODEL"
    if isinstance(error, errors.GatedRepoError):
        return f"the hub has it behind a gate; accept its terms at {hub}/{model}, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such model; check the spelling, and if it is private, {_LOG_IN}{_hint(model)}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"it cannot be saved in {cache}: {error.strerror}; set HF_HOME to a folder that can take it"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the hub has no config.json for it; check the spelling, and give a safetensors checkpoint"
    if constants.HF_HUB_OFFLINE:
        return f"is not in {cache}; unset HF_HUB_OFFLINE to download it{_hint(model)}"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    said = quoted(str(cause or error).strip().partition("\n")[0], 200)
    if isinstance(cause, errors.HfHubHTTPError):
        return (
            f"the hub at {hub} answered {said}; check the spelling and HF_TOKEN, or try later{_hint(model)}"
        )
    return (
        f"the download from {hub} failed with {said}; check the network and HTTPS_PROXY, set HF_ENDPOINT to "
        "a mirror, or copy the model's folder here and give its path"
    )


def _hint(model: str) -> str:
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    cached = {folder.name.removeprefix("models--").replace("--", "/") for folder in folders} - {model}
    return "".join(f". Did you mean {name}?" for name in difflib.get_close_matches(model, cached, 1, 0.7))
