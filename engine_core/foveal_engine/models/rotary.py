"""Rotary position angles, computed as transformers does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal_engine.models.base import ModelConfig, head_size

# From `mrope_section` and the count of a head's frequencies, to the axis that each of them reads.
AxisRule = Callable[[Sequence[int] | None, int], Tensor]


class Rotary:
    def __init__(self, text: ModelConfig, device: torch.device, rule: AxisRule | None = None) -> None:
        size, kind = head_size(text), text.rope_parameters["rope_type"]
        if kind == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, self._gain = 1.0 / text.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late: it takes seconds

            frequencies, self._gain = ROPE_INIT_FUNCTIONS[kind](text)
        self._frequencies = torch.cat([-frequencies, frequencies]).to(device)
        sections, count = text.rope_parameters.get("mrope_section"), len(frequencies)
        axes = rule(sections, count) if rule else torch.zeros(count, dtype=torch.int64)
        self._axes = axes.repeat(2).to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, 1, head size]`, at `[tokens]` or `[3, tokens]`.

        The sines carry the sign of the rotated half.
        """
        places = positions.view(-1, 1, 1) if positions.ndim == 1 else positions.T[:, None, self._axes]
        angles = places.contiguous() * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return cos.to(dtype), sin.to(dtype)


def axes_in_runs(sections: Sequence[int] | None, count: int) -> Tensor:
    """Time, height and width have a run of frequencies each."""
    axes = [axis % 3 for axis, run in enumerate(sections or (16, 24, 24)) for _ in range(run)]
    if len(axes) != count:
        raise ValueError(f"mrope_section adds up to {len(axes)}, but a head has {count} frequencies")
    return torch.tensor(axes)


def axes_by_turns(sections: Sequence[int] | None, count: int) -> Tensor:
    """Time, height and width take turns, and time has the frequencies that are left."""
    axes = torch.zeros(count, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * (sections or (24, 20, 20))[axis] : 3] = axis
    return axes
