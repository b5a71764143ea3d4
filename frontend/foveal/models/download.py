"""Find a model's folder: on this machine, on the hub, or put together from GGUF files."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from foveal.errors import StartError
from foveal.models.gguf import Files, describe_gguf
from foveal.models.gguf.choice import choose_model, is_gguf
from foveal.models.hub import CODE_FILES, SMALL_FILES, download, download_small_files
from foveal_shared.config import EngineConfig
from foveal_shared.weights import GGUF_INDEX, INDEX, SINGLE, weight_files

_OF_THE_WEIGHTS = (
    "config.json",
    INDEX,
    GGUF_INDEX,
    "adapter_config.json",
)  # `--tokenizer` brings none of these


def with_models_found(config: EngineConfig) -> EngineConfig:
    """Put folders in place of the names of the model and of its draft model."""
    parts = config.mmproj, config.tokenizer
    folder = find_model(config.model, config.trust_remote_code, bool(config.backend), *parts)
    speculation = config.speculative_config
    if speculation.draft_model and not config.backend:
        try:
            speculation = replace(speculation, model=str(find_model(speculation.draft_model)))
        except StartError as error:
            raise StartError(f"--speculative-config: {error}") from error
    return replace(config, model=str(folder), speculative_config=speculation)


def find_model(
    model: str,
    trust_remote_code: bool = False,
    remote: bool = False,
    mmproj: str | None = None,
    tokenizer: str | None = None,
) -> Path:
    """A checkpoint's folder is returned as it is. For `remote` workers, its weights are not downloaded."""
    path = _locate(model, trust_remote_code, remote, with_tower=not mmproj)
    if path.is_file():
        tower = Path(os.path.abspath(os.path.expanduser(mmproj))) if mmproj else None
        files = describe_gguf(path, tower, with_tokenizer=not tokenizer)
    elif mmproj:
        raise StartError(
            f"--mmproj is for a GGUF file, and {model} is a checkpoint with its own tower or none"
        )
    elif tokenizer:
        files = _without_tokenizer(path, remote)
    else:
        return path
    return _folder_of({**files, **(_tokenizer_files(tokenizer) if tokenizer else {})}, path.stem)


def _locate(model: str, trust_remote_code: bool, remote: bool, with_tower: bool) -> Path:
    """A checkpoint's folder, or a GGUF file. A link to one is not followed, so its tower stays beside it."""
    name, _, tag = (model, "", "") if os.path.exists(os.path.expanduser(model)) else model.partition(":")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        is_checkpoint = (path / SINGLE).exists() or (path / INDEX).exists()
        names = [str(file.relative_to(path)) for pattern in ("*", "*/*") for file in path.glob(pattern)]
        if tag or (not is_checkpoint and any(map(is_gguf, names))):
            return path / choose_model(names, tag or None, name)[0]
        return path.resolve()
    if os.path.isfile(path) and not path.name.endswith((".json", ".safetensors", ".bin")):
        return path
    if os.path.exists(path):
        raise StartError(f"{model} is a file, but no GGUF file; give the folder that holds config.json")
    if is_gguf(name):
        raise StartError(f"there is no file {name}; for one on the hub, write OWNER/MODEL:Q4_K_M")
    return download(name, tag or None, trust_remote_code, remote, with_tower)


def _without_tokenizer(folder: Path, remote: bool) -> Files:
    try:
        weights = [] if remote else weight_files(folder)
    except ValueError as error:
        raise StartError(str(error)) from error
    others = (
        file
        for pattern in (*_OF_THE_WEIGHTS, "generation_config.json", CODE_FILES)
        for file in folder.glob(pattern)
    )
    return {str(file.relative_to(folder)): file for file in (*weights, *others)}


def _tokenizer_files(model: str) -> Files:
    folder = Path(path).resolve() if os.path.isdir(path := os.path.expanduser(model)) else None
    try:
        folder = folder or download_small_files(model)
    except StartError as error:
        raise StartError(f"--tokenizer {error}") from error
    files: dict[str, bytes | Path] = {
        file.name: file for pattern in SMALL_FILES for file in folder.glob(pattern)
    }
    if not any(name.startswith("tokenizer") for name in files):
        raise StartError(f"--tokenizer {model} has no tokenizer; give a checkpoint in transformers' form")
    return {name: file for name, file in files.items() if name not in _OF_THE_WEIGHTS}


def _folder_of(files: Files, name: str) -> Path:
    """Make a temporary folder that lasts as long as this process."""
    try:
        folder = Path(top := tempfile.mkdtemp(prefix="foveal-"), name)
        atexit.register(_remove, top, os.getpid())
        for relative, content in files.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                (folder / relative).symlink_to(content)
            else:
                (folder / relative).write_bytes(content)
    except OSError as error:
        raise StartError(f"cannot write the model's settings to a temporary folder: {error}") from error
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and no forked child
        shutil.rmtree(folder, ignore_errors=True)
