"""Gemma 4's towers. A unit is an image, a frame, or the log-mel features of up to 30 seconds of sound."""

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module
from foveal_engine.models.inputs import packed, unpack
from foveal_engine.models.towers.patches import PatchTower
from foveal_shared.messages import Pixels

_MOST_ROWS = 1120  # of a picture: the largest `max_soft_tokens`
_MOST_SOUND_ROWS = 750


class Gemma4Tower(PatchTower):
    def __init__(self, config: ModelConfig) -> None:
        if not getattr(config, "vision_config", None):
            raise ValueError("this Gemma 4 has no vision tower; take a checkpoint that has one")
        super().__init__(config.vision_config.patch_size, config.vision_config.pooling_kernel_size)
        self._audio: ModelConfig = getattr(config, "audio_config", None)
        self.has_audio = bool(self._audio)
        self.both_ways = config.text_config.use_bidirectional_attention == "vision"
        if self.has_audio and self.both_ways:  # the engine lets all spans attend both ways, or none
            raise ValueError("a Gemma 4 with an audio tower cannot also set use_bidirectional_attention")

    def is_sound(self, pixels: Pixels) -> bool:
        """Whether the unit is a sound. Only transformers' module encodes those."""
        return self.has_audio and len(pixels.shape) == 1

    def drop_decoder(self, config: ModelConfig) -> None:
        text = config.text_config
        text.num_hidden_layers = text.num_kv_shared_layers = text.hidden_size_per_layer_input = 0

    def rows_for(self, pixels: Pixels) -> int:
        """A sound's stated count is trusted. The encoder checks it, and fails a unit that gives another."""
        if self.is_sound(pixels):
            if not 1 <= pixels.unit.rows <= _MOST_SOUND_ROWS:
                raise ValueError(f"the encoder takes sounds of 1 to {_MOST_SOUND_ROWS} rows")
            return pixels.unit.rows
        if (rows := super().rows_for(pixels)) > _MOST_ROWS:
            raise ValueError(f"the encoder takes pictures of up to {_MOST_ROWS} cells, not {rows}")
        return rows

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        if self.is_sound(pixels):
            features = unpack(pixels, placement)["input_features"]
            heard = features.new_ones(features.shape[:2], dtype=torch.bool)
            out = model.model.get_audio_features(features, heard)
        else:
            patches = self._patches(pixels, placement)
            down, across = (torch.arange(count, device=placement.device) for count in patches.shape[:2])
            places = torch.cartesian_prod(down, across).flip(1)  # column, then line
            out = model.get_image_features(patches.flatten(0, 1)[None], places[None], return_dict=True)
        rows: Tensor = out.pooler_output[0]
        return rows

    def blank(self, rows: int) -> Pixels:
        """0 rows give the largest picture, which is how start-up learns the longest span."""
        return super().blank(min(rows, _MOST_ROWS) or _MOST_ROWS)

    def small_units(self, rows: int) -> list[Pixels]:
        if not self.has_audio:
            return [self.blank(rows)]
        silence = torch.zeros(1, 4 * rows, self._audio.subsampling_conv_channels[0])  # frames by bands
        return [self.blank(rows), packed(rows, {"input_features": silence})]
