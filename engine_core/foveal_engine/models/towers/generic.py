"""The tower of any other model. A unit is its processor's whole output for a prompt of one image."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module, Tower
from foveal_engine.models.inputs import packed, unpack
from foveal_shared.messages import Pixels


class _Reached(Exception):
    """The model is about to call its decoder, with these arguments."""


def decoder_arguments(model: Module, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Run the model's own forward pass up to its decoder."""

    def stop(module: Module, args: object, kwargs: dict[str, Any]) -> None:
        if kwargs.get("paged_attention") is None:  # while an encoding is paused, other requests decode
            raise _Reached(kwargs)

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model(**inputs, use_cache=False)
        except _Reached as reached:
            arguments: dict[str, Any] = reached.args[0]
            return arguments
    raise ValueError("the model never calls its decoder")


class GenericTower(Tower):
    patches_per_row = 4  # a guess; it only paces the encoder

    def __init__(self, config: ModelConfig, folder: Path, trust_remote_code: bool) -> None:
        self.depth = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
        self.row_token: int = config.image_token_id
        self._folder, self._trust_remote_code = folder, trust_remote_code

    def rows_for(self, pixels: Pixels) -> int:
        """Trust the stated count. The encoder checks it, and fails a unit that gives another."""
        if len(pixels.shape) != 1:
            raise ValueError(f"the encoder takes a processor's tensors, not pixels of shape {pixels.shape}")
        return pixels.unit.rows

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        inputs = unpack(pixels, placement)
        given = decoder_arguments(model, inputs)
        rows = given["inputs_embeds"][inputs["input_ids"] == self.row_token]
        return torch.cat([rows, *(given["deepstack_visual_embeds"] if self.depth else ())], 1)

    def blank(self, rows: int) -> Pixels:
        side = min(32 * math.isqrt(rows), 4096)
        return self.sample(side, side)

    def sample(self, height: int, width: int, before: str = "", after: str = "") -> Pixels:
        """Run the processor on a picture of noise between two texts."""
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust_remote_code)
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
        out = processor(
            text=[before + processor.image_token + after], images=[[picture]], return_tensors="pt"
        )
        tensors = {name: value for name, value in out.items() if isinstance(value, Tensor)}
        return packed(int((out["input_ids"] == self.row_token).sum()), tensors)
