"""Read a LoRA adapter from PEFT's files, or say by name what in it is not supported."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from safetensors import SafetensorError, deserialize

from foveal.errors import quoted
from foveal_shared.adapters import Array, Changes, LowRank, module_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_MERGE = "merge it with PEFT's merge_and_unload, and serve the result"
_TENSOR = re.compile(r"(.+)\.lora_(A|B|magnitude_vector)(?:\.weight)?")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# The other values of `init_lora_weights` change the base model's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# These matter only in training, or say which modules have tensors, which the tensors say themselves.
_WITHOUT_EFFECT = (
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config", "task_type"),
    *("ensure_weight_tying", "eva_config", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
)


class PeftConfig(Struct, frozen=True):
    base_model_name_or_path: str | None = None
    peft_type: str = "LORA"
    r: Annotated[int, Meta(ge=1)] = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    bias: str = "none"


def read_config(folder: Path) -> PeftConfig:
    """Raises `ValueError`, with a message that follows the adapter's name."""
    try:
        stated = {k: v for k, v in json.loads((folder / CONFIG).read_bytes()).items() if v is not None}
        config = msgspec.convert(stated, PeftConfig)
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(f"has no {CONFIG} that can be read: {error}") from error
    known = *PeftConfig.__struct_fields__, *_WITHOUT_EFFECT
    is_supported = {
        "peft_type": config.peft_type == "LORA",
        **{name: not value for name, value in stated.items() if name not in known},
        "init_lora_weights": config.init_lora_weights in _PLAIN_INITS,
        "bias": config.bias == "none",
    }
    for name in is_supported:
        if not is_supported[name]:
            raise ValueError(f"sets {name} to {quoted(stated[name])}, which is not supported; {_MERGE}")
    return config


def read_changes(folder: Path, most_rank: int | None) -> Changes:
    """Read each module's update. One that is zero, as in a module that was never trained, is left out."""
    config, changes = read_config(folder), {}
    for path, tensors in sorted(_tensors_by_module(folder).items()):
        if tensors.keys() != {"A", "B", *["magnitude_vector"] * config.use_dora}:
            raise ValueError(f"has the tensors {', '.join(sorted(tensors))} for {path}, against its {CONFIG}")
        down, up, magnitudes = tensors["A"], tensors["B"], tensors.get("magnitude_vector")
        name = path.removeprefix("base_model.model.")
        rank = _setting(config.rank_pattern, name, config.r)
        if down.shape[:1] != (rank,) or math.prod(up.shape[1:]) != rank:
            raise ValueError(f"has the shapes {down.shape} and {up.shape} in {name}, whose r is {rank}")
        if magnitudes and math.prod(magnitudes.shape) != up.shape[0]:
            raise ValueError(
                f"has {math.prod(magnitudes.shape)} magnitudes for the {up.shape[0]} outputs of {name}"
            )
        if most_rank and rank > most_rank:
            raise ValueError(f"has the rank {rank}, above the limit of {most_rank} (--max-lora-rank)")
        alpha = _setting(config.alpha_pattern, name, config.lora_alpha)
        if magnitudes or up.data.count(0) < len(up.data):
            changes[module_name(path)] = LowRank(
                down, up, alpha / rank ** (0.5 if config.use_rslora else 1), magnitudes
            )
    return changes


def _tensors_by_module(folder: Path) -> dict[str, dict[str, Array]]:
    if not (folder / WEIGHTS).exists():
        raise ValueError(f"has no {WEIGHTS}; save it with PEFT's save_pretrained, as safetensors")
    try:
        tensors = deserialize((folder / WEIGHTS).read_bytes())
    except (OSError, SafetensorError) as error:
        raise ValueError(f"has a damaged {WEIGHTS}: {error}") from error
    if not tensors:
        raise ValueError(f"has no tensor in {WEIGHTS}")
    modules: defaultdict[str, dict[str, Array]] = defaultdict(dict)
    for name, tensor in sorted(tensors):
        if not (found := _TENSOR.fullmatch(name)):
            raise ValueError(
                f"has the tensor {quoted(name, 200)}, which is no LoRA of a linear map; {_MERGE}"
            )
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(f"has {name} in {tensor['dtype']}, but only {', '.join(_DTYPES)} are read")
        array = Array(_DTYPES[tensor["dtype"]], tuple(tensor["shape"]), bytes(tensor["data"]))
        modules[found[1]][found[2]] = array
    return modules


def _setting(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """As in PEFT, a pattern is a regular expression for the end of a module's name. The first one wins."""
    try:
        return next((v for key, v in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)
    except re.error as error:
        raise ValueError(f"has a pattern in {CONFIG} that is no regular expression: {error}") from error
