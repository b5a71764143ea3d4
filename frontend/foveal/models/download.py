"""Find a model's folder: on this machine, on the hub, or put together from GGUF files."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from foveal.errors import StartError, quoted
from foveal.models import peft
from foveal.models.gguf import Files, describe_gguf
from foveal.models.gguf.choice import choose_model, is_gguf
from foveal.models.hub import (
    CODE_FILES,
    SMALL_FILES,
    download,
    download_adapter,
    download_small_files,
    short_name,
)
from foveal.models.sentence_files import NESTED_FILES
from foveal_shared.config import EngineConfig, LoraModule
from foveal_shared.weights import GGUF_INDEX, INDEX, SINGLE, weight_files

logger = logging.getLogger(__name__)

_OF_THE_WEIGHTS = ("config.json", INDEX, GGUF_INDEX, peft.CONFIG)  # `--tokenizer` brings none of these


def with_models_found(config: EngineConfig) -> EngineConfig:
    """Put folders in place of the names of the model, of its adapters and of its draft model."""
    remote = bool(config.backend)
    path = _locate(
        config.model, config.revision, config.trust_remote_code, remote, with_tower=not config.mmproj
    )
    is_whole = (path / "config.json").exists() and (remote or _has_weights(path))
    own = (
        LoraModule(config.model, str(path))
        if (path / peft.CONFIG).exists() and not (remote and is_whole)
        else None
    )
    if own and not is_whole:
        folder = _base_of(path, config)
    else:
        folder = _assembled(path, config.model, remote, config.mmproj, config.tokenizer)
    names = [module.name for module in config.lora_modules]
    for name in {name for name in names if names.count(name) > 1}:
        raise StartError(f"--lora-modules has two adapters with the name {quoted(name)}")
    try:
        modules = [m if remote else replace(m, path=str(find_adapter(m.path))) for m in config.lora_modules]
    except StartError as error:
        raise StartError(f"--lora-modules: {error}") from error
    config = replace(config, own_adapter=own, lora_modules=tuple(modules))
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
    path = _locate(model, None, trust_remote_code, remote, with_tower=not mmproj)
    return _assembled(path, model, remote, mmproj, tokenizer)


def find_adapter(name: str) -> Path:
    if os.path.isfile(path := os.path.expanduser(name)):
        raise StartError(f"{name} is a file; give the folder that holds {peft.CONFIG}")
    return Path(path).resolve() if os.path.isdir(path) else download_adapter(name)


def _has_weights(folder: Path) -> bool:
    return (folder / SINGLE).exists() or (folder / INDEX).exists()


def _base_of(adapter: Path, config: EngineConfig) -> Path:
    """The model that an adapter names. A tokenizer, processor or template that was saved with it wins."""
    remote = bool(config.backend)
    try:
        if not (name := peft.read_config(adapter).base_model_name_or_path):
            raise ValueError("names no base model; serve that, and give the adapter to --lora-modules")
    except ValueError as error:
        raise StartError(f"the adapter {config.model} {error}") from error
    try:
        base = find_model(name, config.trust_remote_code, remote, config.mmproj, config.tokenizer)
    except StartError as error:
        advice = "or serve the base by its own name, and give the adapter to --lora-modules"
        raise StartError(f"the base of the adapter {config.model}: {error}; {advice}") from error
    if (base / peft.CONFIG).exists():
        raise StartError(f"the base of the adapter {config.model} is an adapter too; merge that one first")
    if config.tokenizer or not (own := _small_files(adapter)):
        return base
    return _folder_of(
        {**_small_files(base), **_without_tokenizer(base, remote), **own}, short_name(str(base))
    )


def _assembled(path: Path, model: str, remote: bool, mmproj: str | None, tokenizer: str | None) -> Path:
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


def _locate(
    model: str, revision: str | None, trust_remote_code: bool, remote: bool, with_tower: bool
) -> Path:
    """A checkpoint's folder, or a GGUF file. A link to one is not followed, so its tower stays beside it."""
    name, _, tag = (model, "", "") if os.path.exists(os.path.expanduser(model)) else model.partition(":")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if revision and os.path.exists(path):
        logger.warning("--revision has no effect, since %s is on this machine", name)
    if os.path.isdir(path):
        is_checkpoint = _has_weights(path) or (path / peft.WEIGHTS).exists()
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
    return download(name, revision, tag or None, trust_remote_code, remote, with_tower)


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
    files = _small_files(folder)
    if not any(name.startswith("tokenizer") for name in files):
        raise StartError(f"--tokenizer {model} has no tokenizer; give a checkpoint in transformers' form")
    return files


def _small_files(folder: Path) -> Files:
    files = (file for pattern in (*SMALL_FILES, *NESTED_FILES) for file in folder.glob(pattern))
    return {name: file for file in files if (name := str(file.relative_to(folder))) not in _OF_THE_WEIGHTS}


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
