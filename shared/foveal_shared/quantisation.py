"""What `config.json` says about a quantised safetensors checkpoint, or why it cannot be read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_SERVED = "GGUF, AWQ, GPTQ, FP8 and compressed-tensors are served"
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Scheme(NamedTuple):
    """What the tensors do not tell. They only show which matrices are quantised, and at how many bits."""

    method: str
    groups: frozenset[int] = frozenset()  # inputs that share a scale, unless all do
    block_outputs: int = 1  # outputs that share a scale, unless all do
    zero_offset: int = 0  # GPTQ's first format stores each zero point one too low


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """`None` for a checkpoint that is not quantised. Raises `ValueError` for one that cannot be read."""
    if config.get("quantization"):
        raise _refusal("mlx")
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not stated:
        return None
    method = str(stated.get("quant_method", "bitsandbytes"))  # its early versions wrote no method
    try:
        if method in ("awq", "gptq"):
            return _awq_or_gptq(method, stated)
        if method in ("fp8", "fbgemm_fp8"):
            outputs, inputs = stated.get("weight_block_size") or (1, 0)
            return Scheme(method, frozenset({inputs} - {0}), outputs)
        if method == "compressed-tensors":
            return _compressed(stated)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the quantization_config of config.json cannot be read: {error!r}") from error
    raise _refusal(method)


def _awq_or_gptq(method: str, stated: Mapping[str, Any]) -> Scheme:
    named = (stated.get(key) for key in ("checkpoint_format", "version" if method == "awq" else "", "format"))
    form = str(next(filter(None, named), "gemm" if method == "awq" else "gptq")).lower()
    if form not in (("gemm",) if method == "awq" else ("gptq", "gptq_v2")) or stated.get("is_marlin_format"):
        raise _refusal(f"{method}, in the format {'marlin' if stated.get('is_marlin_format') else form}")
    parts = [stated, *(stated.get("dynamic") or {}).values()]
    for part in parts:
        if (bits := part.get("bits", 4)) not in ((4,) if method == "awq" else (4, 8)):
            raise _refusal(f"{method}, at {bits} bits")
    groups = frozenset(size for part in parts if (size := part.get("group_size", 128)) > 0)
    return Scheme(method, groups, zero_offset=int(form == "gptq"))


def _compressed(stated: Mapping[str, Any]) -> Scheme:
    if stated.get("transform_config"):
        raise _refusal("compressed-tensors, with transforms")
    if (form := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors, in the format {form}")
    groups, blocks = set[int](), set[int]()
    for group in stated["config_groups"].values():
        if not (weights := group.get("weights")):
            continue
        if (form := group.get("format") or stated["format"]) not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors, in the format {form}")
        if (bits := weights["num_bits"]) not in ((4, 8) if weights.get("type", "int") == "int" else (8,)):
            raise _refusal(f"compressed-tensors, at {bits} bits")
        outputs, inputs = weights.get("block_structure") or (1, weights.get("group_size") or 0)
        groups.add(inputs)
        blocks.add(outputs)
    return Scheme(
        "compressed-tensors", frozenset(size for size in groups if size > 0), max(blocks, default=1)
    )


def _refusal(kind: str) -> ValueError:
    return ValueError(f"the checkpoint is quantised ({kind}), which cannot run; {_SERVED}")
