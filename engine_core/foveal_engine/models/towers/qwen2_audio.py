"""Qwen2-Audio's tower. A unit is one window of log-mel features; its form is the frames that hold sound."""

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module, Tower
from foveal_engine.models.inputs import packed, unpack
from foveal_shared.messages import Pixels


class SoundTower(Tower):
    patches_per_row = 2
    loader = "Qwen2AudioForConditionalGeneration"

    def __init__(self, config: ModelConfig) -> None:
        self._places: int = config.audio_config.max_source_positions  # two frames each
        self._bands: int = config.audio_config.num_mel_bins

    def rows_for(self, pixels: Pixels) -> int:
        if len(pixels.shape) != 1 or len(pixels.form) != 1 or not 3 <= pixels.form[0] <= 2 * self._places:
            raise ValueError(f"the encoder takes the features of 3 to {2 * self._places} frames of sound")
        return (pixels.form[0] + 1) // 4

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        base: Module = getattr(model, "model", model)
        features = unpack(pixels, placement)["input_features"]
        mask = features.new_zeros(self._places)
        mask[(pixels.form[0] + 1) // 2 :] = torch.finfo(mask.dtype).min
        out = base.audio_tower(features, attention_mask=mask.expand(1, 1, self._places, -1))
        rows: Tensor = base.multi_modal_projector(out.last_hidden_state[0, : pixels.unit.rows])
        return rows

    def blank(self, rows: int) -> Pixels:
        frames = 2 * self._places
        return packed(frames // 4, {"input_features": torch.zeros(1, self._bands, frames)}, (frames,))
