"""Download a model from the Hugging Face hub, or say why that failed."""

import difflib
import errno
import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from foveal.errors import StartError, quoted
from foveal.media.transforms.processor import ModelSource
from foveal.models import peft
from foveal.models.families.detect import choose_family
from foveal.models.gguf.choice import choose_model, is_gguf, towers_for
from foveal.models.gguf.decoders import known_architecture
from foveal.models.sentence_files import MODULES, NESTED_FILES
from foveal_shared.store.address import without_password
from foveal_shared.weights import SINGLE, weight_names

logger = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
CODE_FILES = "*.py"
_IN_THE_CACHE = re.compile(r"models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+$")
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


def download(
    model: str, revision: str | None, tag: str | None, trust_remote_code: bool, remote: bool, with_tower: bool
) -> Path:
    """Return a checkpoint's folder, or a GGUF file. For `remote` workers, skip a checkpoint's weights."""
    from huggingface_hub import errors, hf_hub_download  # slow, and a folder needs none of it

    def as_gguf(names: list[str], is_online: bool) -> Path | None:
        if not (tag or any(map(is_gguf, names))):
            return None
        parts = choose_model(names, tag, model)
        towers = towers_for(os.path.basename(parts[0]), names)[:with_tower]
        fetch = partial(hf_hub_download, model, revision=revision, local_files_only=not is_online)
        first, *_ = map(fetch, (*parts, *towers))
        return Path(first)

    listed = partial(_listed, model, revision)
    logger.info("looking for %s on the Hugging Face hub and in its cache", model)
    with _explained(model, revision):
        if (tag or model.upper().endswith("GGUF")) and (file := as_gguf(*listed())):
            return file
        try:
            folder = _checkpoint(model, revision, trust_remote_code, remote)
        except errors.EntryNotFoundError as error:
            is_online = isinstance(error, errors.RemoteEntryNotFoundError)
            if file := as_gguf(*listed()) if is_online else as_gguf(_in_cache(model, revision), False):
                return file
            raise
        has_weights = remote or any(folder.rglob("*.safetensors"))  # GGUF files often come with a config.json
        return folder if has_weights else as_gguf(*listed()) or folder


def short_name(path: str) -> str:
    """A model's name without its owner or parent folders, which differ from machine to machine."""
    path = path.rstrip("/")
    return found[1] if (found := _IN_THE_CACHE.search(path)) else path.rpartition("/")[2]


def download_small_files(model: str) -> Path:
    with _explained(model):
        return _small_files(model, None)


def download_adapter(name: str) -> Path:
    with _explained(name):
        return _small_files(name, None, peft.WEIGHTS)


def _checkpoint(model: str, revision: str | None, trust_remote_code: bool, remote: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    # An architecture that cannot run is refused before its gigabytes are fetched.
    try:
        folder = os.path.dirname(hf_hub_download(model, "config.json", revision=revision))
    except errors.EntryNotFoundError as error:
        with suppress(errors.EntryNotFoundError):
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            hf_hub_download(model, peft.CONFIG, revision=revision, local_files_only=is_offline)
            return _small_files(model, revision, *[peft.WEIGHTS] * (not remote))
        raise error
    choose_family(ModelSource(folder, trust_remote_code), remote)
    snapshot = _small_files(model, revision, *[CODE_FILES] * trust_remote_code)
    if remote:
        return snapshot
    weights = [SINGLE, peft.WEIGHTS, *map(glob.escape, _weight_names(snapshot))]
    return Path(snapshot_download(model, revision=snapshot.name, allow_patterns=weights))


def _small_files(model: str, revision: str | None, *others: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*SMALL_FILES, *others]
    snapshot = Path(snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
    if (snapshot / MODULES).exists():
        snapshot_download(model, revision=snapshot.name, allow_patterns=[*NESTED_FILES])
    return snapshot


def _listed(model: str, revision: str | None) -> tuple[list[str], bool]:
    """A repository's files, and whether the hub named them. If it did not, they are those in the cache."""
    from huggingface_hub import model_info

    try:
        info = model_info(model, revision=revision, expand=["siblings", "gguf"], timeout=10)
    except Exception:
        if cached := _in_cache(model, revision):
            return cached, False
        raise
    # The hub reads one of the files, which may be the tower's.
    if (architecture := (info.gguf or {}).get("architecture", "clip")) != "clip":
        known_architecture(architecture, model)
    return [file.rfilename for file in info.siblings or ()], True


def _in_cache(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    ref = folder / "refs" / (revision or "main")
    snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "main")
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]


@contextmanager
def _explained(model: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise StartError(f"{model} is not a folder, and {_explain(model, revision, error)}") from error


def _weight_names(folder: Path) -> list[str]:
    try:
        return weight_names(folder)
    except ValueError as error:
        raise StartError(str(error)) from error


def _explain(model: str, revision: str | None, error: Exception) -> str:
    """Say why a download failed, and what to do about it."""
    from huggingface_hub import constants, errors

    hub, cache = without_password(constants.ENDPOINT), constants.HF_HUB_CACHE
    if isinstance(error, errors.HFValidationError):
        return "is no hub name either; check the path, or write the name as OWNER/MODEL"
    if isinstance(error, errors.GatedRepoError):
        return f"the hub has it behind a gate; accept its terms at {hub}/{model}, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such model; check the spelling, and if it is private, {_LOG_IN}{_hint(model)}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no branch, tag or commit {quoted(revision)} of it; check --revision"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"it cannot be saved in {cache}: {error.strerror}; set HF_HOME to a folder that can take it"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the hub has no config.json for it, and no GGUF file; check the spelling"
    if constants.HF_HUB_OFFLINE:
        at = f" at --revision {quoted(revision)}" if revision else ""
        return f"is not in {cache}{at}; unset HF_HUB_OFFLINE to download it{_hint(model)}"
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
