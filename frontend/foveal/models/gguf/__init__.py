"""Describe GGUF files as the small files of a transformers checkpoint, so that all else reads them as one."""

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from foveal.errors import StartError
from foveal.models.gguf.choice import likeness, towers_for
from foveal.models.gguf.decoders import FREQUENCIES, Config, architecture_of, decoder_config, layer_count
from foveal.models.gguf.fused import unfused
from foveal.models.gguf.header import Header, read_header
from foveal.models.gguf.towers import GEMMA3_ROW, describe_tower, tower_mismatch, tower_tensors
from foveal.models.gguf.vocabulary import Vocabulary
from foveal_shared.disk_cache import cached_by_files
from foveal_shared.memory import trim_heap
from foveal_shared.weights import GGUF_INDEX

logger = logging.getLogger(__name__)

Files = Mapping[str, bytes | Path]  # by name, a file's content or the path to link to


def describe_gguf(path: Path, mmproj: Path | None, with_tokenizer: bool = True) -> Files:
    """The files of a checkpoint's folder. Without `mmproj`, the tower is looked for beside the model."""
    architecture_of(model := read_header(path))
    model = unfused(model)
    tower = _named_tower(model, mmproj) if mmproj else _tower_beside(model, path)

    def describe() -> dict[str, bytes]:
        try:
            return _small_files(model, tower, with_tokenizer)
        except StartError:
            raise
        except Exception as error:  # a damaged value can fail in any way
            raise StartError(f"{model.path} has settings or tokens that cannot be used: {error!r}") from error

    code = sorted(Path(__file__).parent.glob("*.py"))
    key = msgspec.msgpack.encode((model, tower, with_tokenizer))
    small = cached_by_files(dict[str, bytes], code, describe, key)
    layers = layer_count(model)
    tensors = {
        name: tensor
        for name, tensor in model.tensors.items()
        if name != FREQUENCIES and not ((layer := re.match(r"blk\.(\d+)", name)) and int(layer[1]) >= layers)
    }
    index, links = {}, {}
    for folder, part in (("", tensors), ("tower/", tower_tensors(tower) if tower else {})):
        for name, tensor in part.items():
            links[file := folder + os.path.basename(tensor.file)] = Path(tensor.file)
            index[name] = tensor._replace(file=file)
    trim_heap()
    return {**small, **links, GGUF_INDEX: msgspec.json.encode(index)}


def _named_tower(model: Header, path: Path) -> Header:
    if cause := tower_mismatch(model, tower := read_header(path)):
        raise StartError(f"--mmproj {path} does not belong to {model.path}: {cause}")
    return tower


def _tower_beside(model: Header, path: Path) -> Header | None:
    """Find the model's tower. A folder may hold many, so it must fit, and be the only likely one."""
    architecture = architecture_of(model)
    is_llama = model.architecture == "llama"  # only its template tells a SmolVLM from a text model
    has_rows = is_llama and "<image>" in model.get("tokenizer.chat_template", "")
    if not architecture.towers or (is_llama and not has_rows):
        return None
    # A repository keeps a split model in a folder of its own, and the tower above it.
    is_in_subfolder = path.parent.name.upper() in path.name.upper()
    folders = [path.parent, path.parent.parent] if is_in_subfolder else [path.parent]
    found = ([folder / name for name in towers_for(path.name, os.listdir(folder))] for folder in folders)
    towers = [*map(read_header, next(filter(None, found), []))]
    fitting = [tower for tower in towers if not tower_mismatch(model, tower)]
    if not fitting:
        _report_missing_tower(model, towers, is_needed=has_rows or not architecture.decoder)
        return None
    name = model.get("general.name", None)
    same = [t for t in fitting if likeness(path.name, os.path.basename(t.path)) == 1]
    fitting = same or [tower for tower in fitting if tower.get("general.name", None) == name] or fitting
    if not same and len({tower.get("general.name", None) for tower in fitting}) > 1:
        listed = ", ".join(os.path.basename(tower.path) for tower in fitting)
        raise StartError(
            f"several mmproj files could belong to {model.path}; give one of {listed} to --mmproj"
        )
    logger.info("the tower is %s", fitting[0].path)
    return fitting[0]


def _report_missing_tower(model: Header, mismatched: list[Header], is_needed: bool) -> None:
    cause = f"no mmproj file lies beside {model.path}"
    if mismatched:
        cause = (
            f"{mismatched[0].path} does not belong to {model.path}: {tower_mismatch(model, mismatched[0])}"
        )
    advice = "download the model's own mmproj file into that folder, or name it with --mmproj"
    if is_needed:
        raise StartError(f"{cause}; {advice}")
    logger.warning("serving text only, since %s; for pictures, %s", cause, advice)


def _small_files(model: Header, tower: Header | None, with_tokenizer: bool) -> dict[str, bytes]:
    vocabulary = Vocabulary(model, [GEMMA3_ROW] if tower and model.architecture == "gemma3" else [])
    config = text = decoder_config(model)
    text["vocab_size"] = max(text["vocab_size"], len(vocabulary))
    settings: Config = {"tokenizer_class": "PreTrainedTokenizerFast", **vocabulary.named()}
    files: dict[str, Config] = {}
    if tower:
        config, processor, tokens = describe_tower(model, tower, vocabulary.ids)
        text["model_type"] = text["model_type"] or f"{config['model_type']}_text"
        config |= {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
        settings["extra_special_tokens"] = {f"{name}_token": token for name, token in tokens.items()}
        files["processor_config.json"] = processor
    files = files | {"tokenizer_config.json": settings} if with_tokenizer else {}
    files |= {"config.json": config, "generation_config.json": vocabulary.generation()}
    texts = {name: json.dumps(values, indent=2) for name, values in files.items()}
    if with_tokenizer:
        texts["tokenizer.json"] = vocabulary.tokenizer().to_str()
    if template := model.get("tokenizer.chat_template", None):
        texts["chat_template.jinja"] = template
    return {name: text.encode() for name, text in texts.items()}
