"""Rotary positions, computed as transformers does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal_engine.layers.attention import Heads
from foveal_engine.layers.base import Angles, ForwardContext

# Takes `mrope_section` and the number of a head's frequencies, and gives the axis that each of them reads.
AxisRule = Callable[[Sequence[int] | None, int], Tensor]

PLAIN_ROPE_TYPES = ("default", "proportional")  # the others need transformers


class Rotary:
    """Turns positions into angles, for the first `size` values of a head.

    A value turns with its neighbour if `in_pairs`, and otherwise with its twin in the other half.
    `layer_type` picks the parameters where each type of layer has its own.
    """

    def __init__(
        self,
        config: Any,
        size: int,
        device: torch.device,
        rule: AxisRule | None = None,
        layer_type: str | None = None,
        in_pairs: bool = False,
    ) -> None:
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if parameters["rope_type"] in PLAIN_ROPE_TYPES:
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, self._gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
            if parameters["rope_type"] == "proportional":  # only the fastest frequencies turn
                frequencies[int(parameters.get("partial_rotary_factor", 1) * size // 2) :] = 0
                frequencies /= parameters.get("factor", 1)
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late: it takes seconds

            compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
            frequencies, self._gain = compute(config, layer_type=layer_type)
        self.size, self.in_pairs = 2 * len(frequencies), in_pairs
        self._frequencies = torch.stack([-frequencies, frequencies], int(in_pairs)).flatten().to(device)
        sections, count = parameters.get("mrope_section"), len(frequencies)
        axes = rule(sections, count) if rule else torch.zeros(count, dtype=torch.int64)
        self._axes = torch.stack([axes, axes], int(in_pairs)).flatten().to(device)

    def __call__(self, positions: Tensor, dtype: torch.dtype) -> Angles:
        """The cosines and sines, `[tokens, 1, size]`, at positions `[tokens]` or `[3, tokens]`.

        The sines carry the sign of the value that they multiply.
        """
        places = positions.view(-1, 1, 1) if positions.ndim == 1 else positions.T[:, None, self._axes]
        angles = places.contiguous() * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return cos.to(dtype), sin.to(dtype)


class PatchRotary(Rotary):
    """A tower's, at positions `[2, patches]`. Half of the frequencies read the line, and half the column."""

    def __init__(self, vision: Any, size: int, device: torch.device) -> None:
        if size % 4:
            raise ValueError(
                f"rotary positions turn pairs on two axes, but the tower's heads have {size} values"
            )
        theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 1e4)
        frequencies = 1.0 / theta ** (torch.arange(0, size // 2, 2, dtype=torch.float32) / (size // 2))
        self.size, self.in_pairs, self._gain = size, False, 1.0
        self._frequencies = torch.cat([-frequencies, -frequencies, frequencies, frequencies]).to(device)
        self._axes = torch.tensor([0, 1, 0, 1]).repeat_interleave(size // 4).to(device)


@dataclass(frozen=True)
class Rotate:
    """Turn the queries and the keys by their positions' angles."""

    heads: Heads
    rotary: Rotary

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        cos, sin = context.angles(self.rotary, x.dtype)
        heads = self.heads.split(x)[:, : self.heads.query + self.heads.kv, : self.rotary.size]
        if self.rotary.in_pairs:
            swapped = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            swapped = heads.roll(self.rotary.size // 2, -1)
        heads.mul_(cos).addcmul_(swapped, sin)
        return x

    def width_after(self, width: int) -> int:
        self.heads.check(width)
        if self.rotary.size > self.heads.size:
            turned, size = self.rotary.size, self.heads.size
            raise ValueError(f"rotary positions turn {turned} values in pairs, but a head has {size}")
        return width


def axes_in_runs(sections: Sequence[int] | None, count: int) -> Tensor:
    """Give time, height and width one run of frequencies each."""
    axes = [axis % 3 for axis, run in enumerate(sections or (16, 24, 24)) for _ in range(run)]
    if len(axes) != count:
        raise ValueError(f"mrope_section adds up to {len(axes)}, but a head has {count} frequencies")
    return torch.tensor(axes)


def axes_by_turns(sections: Sequence[int] | None, count: int) -> Tensor:
    """Let time, height and width take turns, and give time the frequencies that are left."""
    axes = torch.zeros(count, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * (sections or (24, 20, 20))[axis] : 3] = axis
    return axes
