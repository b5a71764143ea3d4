"""Read GGUF files, and undo what llama.cpp's converter did to their tensors.

The frontend has read the headers, and lists the tensors in an index beside `config.json`.
"""

import logging
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.grouped import GroupedWeight
from foveal_engine.layers.stored import FLOATS, StoredWeight
from foveal_engine.layers.weight import FloatWeight, LoadedWeight, with_order
from foveal_engine.models.files.gguf_names import names_for
from foveal_engine.models.files.gguf_types import FLOAT_TYPES, weight_of, widened_bits
from foveal_shared.weights import GgufTensor, gguf_index

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"(blk|deepstack|conv1d)\.(\d+)")
_LAST_PARTS = ("weight", "bias", "input_min", "input_max", "output_min", "output_max")


class GgufFiles:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder, self._text = folder, config.get("text_config", config)
        self._type: str = config["model_type"]
        self._vision: dict[str, Any] = config.get("vision_config", {})
        index, known = gguf_index(folder), names_for(self._type)
        parts: defaultdict[str, list[tuple[int, GgufTensor]]] = defaultdict(list)
        for name, tensor in index.items():
            rank, ours = self._renamed(name, known, tensor.file)
            parts[ours].append((rank, tensor))
        self.names = {name: [tensor for _, tensor in sorted(found)] for name, found in parts.items()}
        self._unread = Counter(tensor.kind for tensor in index.values())  # types of which none was asked for
        self.is_quantised = bool(self._unread.keys() - FLOAT_TYPES.keys())

    def shape(self, name: str) -> tuple[int, ...]:
        parts = self._parts(name)
        shape = [*parts[0].shape]
        shape[".experts." in name] *= 1 if "patch_embed" in name else len(parts)
        return (*shape[:2], len(parts), *shape[2:]) if "patch_embed.proj.weight" in name else tuple(shape)

    def tensor(self, name: str) -> Tensor:
        parts = self._parts(name)
        if "patch_embed.proj.weight" in name:  # the converter gives each frame a tensor
            return torch.stack([self._whole(part) for part in parts], 2)
        values = torch.cat([self._whole(part) for part in parts], int(".experts." in name))
        if (order := self._order_of_outputs(name, len(values))) is not None:
            values = values[order]
        if (order := self._order_of_inputs(name)) is not None:
            values = values[:, order.argsort()]
        return self._unfolded(name, values)

    def matrix(self, name: str) -> StoredWeight:
        parts, shape = self._parts(name), self.shape(name)
        if ".experts." in name:
            stacks, size = [self._stored(part) for part in parts], parts[0].shape[1]
            each = (slice(at, at + size) for at in range(0, shape[0] * size, size))
            return StoredWeight.joined(stack.outputs(rows) for rows in each for stack in stacks)
        if len(shape) != 2:  # a convolution, or a single output
            sides = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
            return StoredWeight.of(
                *sides, FLOATS, lambda rows: FloatWeight(self.tensor(name).reshape(sides)[rows])
            )
        weight = StoredWeight.joined(map(self._stored, parts))
        if (order := self._order_of_outputs(name, shape[0])) is not None:
            weight = weight.outputs(order)
        if (order := self._order_of_inputs(name)) is not None:
            weight = weight.changed(partial(with_order, order=order))
        if "embed_tokens." in name or name == "lm_head.weight":
            # Some of Gemma 3's files end before the image's token.
            zeros = weight.outputs(slice(0, 1)).changed(_zeroed)
            weight = StoredWeight.joined([weight, *[zeros] * (self._text["vocab_size"] - shape[0])])
        return weight

    def _renamed(self, name: str, known: dict[str, str], file: str) -> tuple[int, str]:
        """A tensor's name in transformers, after its rank among the parts of that tensor."""
        pattern, found = _NUMBER.sub(r"\1.{}", name), _NUMBER.search(name)
        stem, _, last = pattern.rpartition(".")
        key = pattern if pattern in known else stem if last in _LAST_PARTS else ""
        number, deep = found and int(found[2]), self._vision.get("deepstack_visual_indexes", ())
        if key not in known or ((is_deep := "deepstack" in key) and number not in deep):
            # It might change the model's answers, as a rotation or a second scale does.
            raise ValueError(
                f"{Path(file).name} has the tensor {name}, which Foveal's {self._type} does not know"
            )
        ours = known[key].format(deep.index(number) if is_deep else number)
        return list(known).index(key), ours if key == pattern else f"{ours}.{last}"

    def _parts(self, name: str) -> list[GgufTensor]:
        if name not in self.names:
            raise ValueError(f"the GGUF files have no tensor for {name}")
        return self.names[name]

    def _stored(self, tensor: GgufTensor) -> StoredWeight:
        outputs, kind = math.prod(tensor.shape[:-1]), FLOATS if tensor.kind in FLOAT_TYPES else tensor.kind
        if (count := self._unread.pop(tensor.kind, 0)) and (bits := widened_bits(tensor.kind)):
            logger.info("%d tensors in %s are widened to %d bits, with the same values", count, kind, bits)

        def read(rows: slice | Tensor) -> LoadedWeight:
            shape = outputs, tensor.size // outputs
            mapped = np.memmap(self._folder / tensor.file, np.uint8, "r", tensor.offset, shape)
            chosen = mapped[rows if isinstance(rows, slice) else rows.numpy()]
            return weight_of(tensor.kind, torch.from_numpy(np.array(chosen)))

        return StoredWeight.of(outputs, tensor.shape[-1], kind, read)

    def _whole(self, tensor: GgufTensor) -> Tensor:
        return self._stored(tensor).floats(FLOAT_TYPES.get(tensor.kind, torch.float32)).view(tensor.shape)

    def _order_of_outputs(self, name: str, count: int) -> Tensor | None:
        """Where each of transformers' outputs lies in the file."""
        text, module = self._text, name.rpartition(".")[0]
        is_llama = text["model_type"] == "llama" and "vision" not in name
        if is_llama and module.endswith(("self_attn.q_proj", "self_attn.k_proj")):
            # llama.cpp turns neighbours together, and transformers the halves of a head.
            return torch.arange(count).view(-1, text["head_dim"] // 2, 2).mT.flatten()
        if ".linear_attn." not in name or module.endswith(("out_proj", ".norm")):
            return None
        keys = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"]
        skipped = keys if module.endswith(("in_proj_qkv", "conv1d")) else 0
        order = self._order_of_values(count - skipped)
        return None if order is None else torch.cat([torch.arange(skipped), skipped + order])

    def _order_of_inputs(self, name: str) -> Tensor | None:
        """Which of transformers' inputs each of the file's is."""
        if not name.endswith("linear_attn.out_proj.weight"):
            return None
        order = self._order_of_values(self.shape(name)[1])
        return None if order is None else order.argsort()

    def _order_of_values(self, count: int) -> Tensor | None:
        """transformers keeps a key head's value heads together. In the file, the key heads take turns."""
        keys, values = self._text["linear_num_key_heads"], self._text["linear_num_value_heads"]
        if keys == values:
            return None
        return torch.arange(count).view(values // keys, keys, -1).transpose(0, 1).flatten()

    def _unfolded(self, name: str, values: Tensor) -> Tensor:
        """Take out the constants that the converter folded in, and restore the shapes."""
        adds_one = self._text["model_type"].startswith(("gemma3", "qwen3_5")) and "visual" not in name
        is_plain = name.endswith(("linear_attn.norm.weight", "vision_tower.post_layernorm.weight"))
        if adds_one and name.endswith("norm.weight") and not is_plain:
            return values.float() - 1
        if name.endswith("A_log"):
            return values.float().neg().log()
        if name.endswith("per_dim_scale"):  # the inverse of softplus
            return values.double().expm1().log().float()
        if name.endswith("conv1d.weight"):
            return values[:, None]
        if name.endswith("patch_embedder.input_proj.weight"):
            return values.movedim(1, -1).flatten(1)
        if name.endswith("shared_expert_gate.weight"):
            return values.view(1, -1)
        return values.squeeze() if name.endswith(("_min", "_max")) else values


def _zeroed(weight: LoadedWeight) -> LoadedWeight:
    if isinstance(weight, GroupedWeight):
        return replace(weight, factors=weight.factors * 0)
    return replace(weight, values=weight.values * 0)
