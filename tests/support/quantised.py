"""Tiny safetensors checkpoints in AWQ, GPTQ, FP8 and compressed-tensors.

compressed-tensors writes its own formats, and reads back all but GPTQ. Beside each checkpoint lies
`original/`: the same model for transformers, with the values that were read back.
"""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d

GROUP = 32
BLOCK = (24, 32)  # the last block of outputs is cut


def _scales(weight, block, top, dtype=torch.float32):
    block = [min(side, size) for side, size in zip(block, weight.shape, strict=True)]
    return (max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / top).to(dtype)


def _words(codes, bits, axis):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, axis)


def _codes(weight, bits, groups):
    """`[inputs, outputs]` codes, with `[groups, outputs]` scales and zero points. Each input has a group."""
    parts = weight.T[groups.argsort()].unflatten(0, (int(groups.max()) + 1, -1))
    scales = ((parts.amax(1) - parts.amin(1)) / (2**bits - 1)).half()
    zeros = (-parts.amin(1) / scales).round().clamp(0, 2**bits - 1)
    return (
        (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1).int(),
        scales,
        zeros.int(),
    )


def _awq(weight):
    codes, scales, zeros = _codes(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = torch.arange(len(weight)).view(-1, 4, 2).mT.flatten()
    tensors = {
        "qweight": _words(codes[:, order], 4, 1),
        "qzeros": _words(zeros[:, order], 4, 1),
        "scales": scales,
    }
    converted = AutoAWQConverter(group_size=GROUP).process({f"m.{n}": t for n, t in tensors.items()})
    scheme = _scheme("pack-quantized", num_bits=4, group_size=GROUP, symmetric=False)
    return tensors, _read_back(scheme, {name[2:]: tensor for name, tensor in converted.items()})


def _gptq(weight, bits=4, group=GROUP, offset=1, reorders=False):
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (inputs if group < 0 else group)
    if reorders:  # by the number of outputs, so that queries and keys differ, and gates and outputs do not
        groups = groups[torch.randperm(inputs, generator=torch.manual_seed(len(weight)))]
    codes, scales, zeros = _codes(weight, bits, groups)
    stored = (zeros - offset) % 2**bits
    tensors = {"qweight": _words(codes, bits, 0), "qzeros": _words(stored, bits, 1), "scales": scales}
    return tensors | {"g_idx": groups.int()}, (scales.float()[groups] * (codes - zeros[groups])).T


def _fp8(weight, block=BLOCK, name="weight_scale_inv"):
    scales = _scales(weight, block, 448)
    each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[
        : len(weight), : weight.shape[1]
    ]
    codes = (weight / each).to(torch.float8_e4m3fn)
    reader = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
    values = reader.process({"m.weight": codes, "m.weight_scale_inv": scales})["m.weight"]
    return {
        "weight": codes,
        name: scales.squeeze() if scales.numel() == 1 else scales,
        "input_scale": torch.ones(1),
    }, values


def _scheme(form, **weights):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights), format=form)


def _compressed(weight, scheme):
    given = scheme.weights
    sides = {"group": (1, given.group_size), "channel": (1, 2**20), "block": given.block_structure}
    top = 448 if given.type == "float" else 2 ** (given.num_bits - 1) - 1
    scales = _scales(weight, sides.get(given.strategy, weight.shape), top, torch.bfloat16)
    state = {"weight": weight, "weight_scale": scales.flatten() if given.strategy == "tensor" else scales}
    if not given.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 3, scales.shape, generator=torch.manual_seed(0)).char()
    tensors = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    return tensors, _read_back(scheme, tensors)


def _read_back(scheme, tensors):
    wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(wide, scheme)["weight"]


def _in_compressed(form, **weights):
    scheme = _scheme(form, **weights)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return partial(_compressed, scheme=scheme), {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": groups,
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
# How to quantise a matrix, and the `quantization_config`.
FORMATS = {
    "AWQ": (
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True},
    ),
    "GPTQ": (_gptq, _GPTQ),
    "GPTQ by activations": (partial(_gptq, reorders=True), _GPTQ | {"desc_act": True}),
    "GPTQ in sixteens": (partial(_gptq, group=16), _GPTQ | {"group_size": 16}),
    "GPTQ v2 at 8 bits": (
        partial(_gptq, bits=8, group=-1, offset=0),
        _GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "FP8 by blocks": (_fp8, {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "FP8": (partial(_fp8, block=(512, 512), name="weight_scale"), {"quant_method": "fp8"}),
    "W4A16": _in_compressed("pack-quantized", num_bits=4, group_size=GROUP),
    "W4A16 with zero points": _in_compressed("pack-quantized", num_bits=4, group_size=GROUP, symmetric=False),
    "W8A16": _in_compressed("pack-quantized", num_bits=8, strategy="channel"),
    "W8A8": _in_compressed("int-quantized", num_bits=8, strategy="channel"),
    "FP8 by outputs": _in_compressed("float-quantized", type="float", strategy="channel"),
    "FP8 by tensors": _in_compressed("float-quantized", type="float", strategy="tensor"),
    "FP8 in compressed blocks": _in_compressed(
        "float-quantized", type="float", strategy="block", block_structure=[*BLOCK]
    ),
}


def save_quantised(folder, model, processor, form):
    """As in published files, the tower, the routers, the head and one projection stay as they are."""
    original, (quantise, stated) = folder / "original", FORMATS[form]
    model.save_pretrained(original)
    processor.save_pretrained(original)
    for file in original.iterdir():
        shutil.copy(file, folder)
    wide, narrow = load_file(original / "model.safetensors"), {}
    for name, weight in wide.items():
        is_kept = re.search(
            r"visual|vision|audio|gate\.w|in_proj_[ab]|router|layers\.1\.self_attn\.k_proj", name
        )
        if ".layers." in name and weight.ndim == 2 and weight.shape[1] % GROUP == 0 and not is_kept:
            tensors, wide[name] = quantise(weight)
            narrow |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
        else:
            narrow[name] = weight
    for place, tensors in ((original, wide), (folder, narrow)):
        save_file(
            {name: t.contiguous() for name, t in tensors.items()},
            place / "model.safetensors",
            {"format": "pt"},
        )
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return folder
