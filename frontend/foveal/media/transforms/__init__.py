"""Turn a decoded picture or sound into the encoder's input."""

from typing import Literal, TypeAlias

from foveal.media.transforms.mel_windows import MelWindows
from foveal.media.transforms.png import Png
from foveal.media.transforms.processor import Processing
from foveal.media.transforms.spectrum import Spectrum, Waveform
from foveal.media.transforms.thumbnail import Thumbnail
from foveal.media.transforms.tiling import Tiling
from foveal.media.transforms.views import Views

# Every transform that a media worker can be sent. msgspec tells them apart by tag.
AnyTransform: TypeAlias = MelWindows | Png | Processing | Spectrum | Thumbnail | Tiling | Views | Waveform

# The slow part of transformers that a family's transforms use. It is loaded once, before workers are forked.
Preload: TypeAlias = Literal["processor", "feature_extractor"] | None
