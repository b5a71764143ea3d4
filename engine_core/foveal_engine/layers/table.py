"""An embedding table. It stays in its weight's format, and only the rows that are asked for are widened."""

from dataclasses import asdict

import torch
from torch import Tensor

from foveal_engine.kernels.grouped import Coding, GroupedWeight, Layout
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.kernels.packing import Packed
from foveal_engine.layers.linear import exactly
from foveal_engine.layers.stored import Weight, loaded
from foveal_engine.layers.weight import FloatWeight


class Table:
    """Looks tokens up. If it is mapped from the cache on disk, unused rows need not stay in memory."""

    def __init__(self, weight: Weight, cache: PackedCache | None) -> None:
        packed = cache.kept(lambda: _packed(weight)) if cache else _packed(weight)
        self.weight: FloatWeight | GroupedWeight
        if facts := packed.facts:
            layout = Layout(**facts | {"coding": Coding(facts["coding"])})  # type: ignore[arg-type]
            self.weight = GroupedWeight(layout, weight.shape[1], **packed.tensors)
        else:
            self.weight = FloatWeight(**packed.tensors)

    def __call__(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        return self.weight.outputs(tokens).floats(dtype).contiguous()


def _packed(stored: Weight) -> Packed:
    if isinstance(weight := loaded(stored), GroupedWeight):
        tensors = {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}
        return Packed({name: int(value) for name, value in asdict(weight.layout).items()}, tensors)
    narrow = exactly(weight.values, torch.bfloat16) if weight.values.dtype is torch.float32 else None
    return Packed({}, {"values": weight.values if narrow is None else narrow})
