"""Gemma 4's transform of sound: the log-mel features of each window, by transformers' own extractor."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct
from numpy.typing import NDArray

from foveal.media.transforms.opaque import OpaqueTiles


class MelSettings(Struct, frozen=True):
    """The settings of `Gemma4AudioFeatureExtractor`, but for dither, whose noise would defeat the caches."""

    feature_size: int
    sampling_rate: int
    frame_length: int  # in samples, as is the hop
    hop_length: int
    min_frequency: float
    max_frequency: float
    preemphasis: float
    preemphasis_htk_flavor: bool
    fft_overdrive: bool
    input_scale_factor: float
    mel_floor: float
    per_bin_mean: tuple[float, ...] | None
    per_bin_stddev: tuple[float, ...] | None

    @classmethod
    def values_of(cls, extractor: Any) -> dict[str, Any]:
        """Read an extractor's settings as plain data."""
        return {name: np.squeeze(getattr(extractor, name)).tolist() for name in cls.__struct_fields__}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return msgspec.convert(values, cls)


class MelWindows(OpaqueTiles, frozen=True, tag=True):
    """Each window is a tile, with no padding. The last is left out if it is too short for one frame."""

    settings: MelSettings
    samples: int  # how many are used, at the extractor's rate
    window: int

    @property
    def rate(self) -> int:
        return self.settings.sampling_rate

    @property
    def frames(self) -> list[int]:
        """The frames of each window. The first is centred on the first sample, and each reads one more."""
        length, hop = self.settings.frame_length, self.settings.hop_length
        sizes = (min(self.window, self.samples - start) for start in range(0, self.samples, self.window))
        counts = ((size + length // 2 - (length + 1)) // hop + 1 for size in sizes)
        return [count for count in counts if count > 0]

    @property
    def nbytes(self) -> int:
        return 4 * self.settings.feature_size * sum(self.frames)

    def apply(self, samples: NDArray[np.float32]) -> list[NDArray[np.uint8]]:
        tiles = []
        for number, frames in enumerate(self.frames):
            window = samples[number * self.window : (number + 1) * self.window]
            out = _built(self.settings)([window], truncation=False)
            features = np.ascontiguousarray(out["input_features"][0][None, :frames], np.float32)
            tiles.append(np.frombuffer(safetensors.numpy.save({"input_features": features}), np.uint8))
        return tiles


@functools.cache
def _built(settings: MelSettings) -> Any:
    from transformers import Gemma4AudioFeatureExtractor  # importing it takes seconds

    arguments = msgspec.structs.asdict(settings)
    for name in ("frame_length", "hop_length"):
        arguments[f"{name}_ms"] = 1000 * arguments.pop(name) / settings.sampling_rate
    return Gemma4AudioFeatureExtractor(**arguments)
