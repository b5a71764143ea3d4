"""Rotary position angles, computed as transformers does."""

import torch
from torch import Tensor

from foveal_engine.models.base import ModelConfig, head_size


class Rotary:
    def __init__(self, text: ModelConfig, device: torch.device) -> None:
        size, kind = head_size(text), text.rope_parameters["rope_type"]
        if kind == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, self._gain = 1.0 / text.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late: it takes seconds

            frequencies, self._gain = ROPE_INIT_FUNCTIONS[kind](text)
        self._frequencies = torch.cat([-frequencies, frequencies]).to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[tokens, 1, head size]`. The sines carry the sign of the rotated half."""
        angles = positions.view(-1, 1, 1) * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return cos.to(dtype), sin.to(dtype)
