"""The transforms of sound: a window's log-mel features, by transformers' own extractor, or plain samples."""

import functools
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy
from msgspec import Struct
from msgspec.structs import asdict
from numpy.typing import NDArray

from foveal.media.transforms.opaque import OpaqueTiles


class Extractor(Struct, frozen=True):
    """The arguments of `WhisperFeatureExtractor`, but for dither, whose noise would defeat the caches."""

    feature_size: int
    sampling_rate: int
    hop_length: int
    chunk_length: int
    n_fft: int


class Spectrum(Struct, frozen=True, tag=True):
    mean: ClassVar[tuple[float, ...]] = ()
    std: ClassVar[tuple[float, ...]] = ()

    extractor: Extractor
    samples: int  # how many are used, at the extractor's rate
    normalize: bool

    @property
    def rate(self) -> int:
        return self.extractor.sampling_rate

    @property
    def form(self) -> tuple[int, ...]:
        """The number of frames that hold sound and not padding."""
        return (-(-self.samples // self.extractor.hop_length),)

    def apply(self, samples: NDArray[np.float32]) -> list[NDArray[np.uint8]]:
        out = _built(self.extractor)(samples, sampling_rate=self.rate, do_normalize=self.normalize)
        features = np.ascontiguousarray(out["input_features"], np.float32)
        return [np.frombuffer(safetensors.numpy.save({"input_features": features}), np.uint8)]


class Waveform(OpaqueTiles, frozen=True, tag=True):
    """Its one tile is a whole sound in float32, for the frontend to take windows from."""

    rate: int
    samples: int

    def apply(self, samples: NDArray[np.float32]) -> list[NDArray[np.uint8]]:
        return [samples.view(np.uint8)]


def extractor_class() -> Any:
    from transformers import WhisperFeatureExtractor  # importing it takes seconds

    return WhisperFeatureExtractor


@functools.cache
def _built(extractor: Extractor) -> Any:
    return extractor_class()(**asdict(extractor))
