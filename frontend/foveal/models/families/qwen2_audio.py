"""Qwen2-Audio: a sound is one window of up to 30 seconds, and takes a row for every 40 ms."""

from collections.abc import Mapping
from typing import Any

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Plan
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.spectrum import Extractor, Spectrum
from foveal.models.families.base import Family, Planners, Settings
from foveal.models.families.layout import Layout
from foveal.models.families.sounds import Sounds, extractor_values

_FRAMES_PER_ROW = 4


class _Sounds(Sounds):
    def __init__(self, extractor: Extractor, layout: Layout) -> None:
        super().__init__(extractor)
        self._layout = layout

    def rows(self, spectrum: Spectrum) -> int:
        return (spectrum.form[0] + 1) // _FRAMES_PER_ROW

    def lay_out(self, rows: int, spectrum: Spectrum, pixel_bytes: int) -> Plan:
        return self._layout.plan(self._layout.row, [rows], spectrum, pixel_bytes=pixel_bytes)


class Qwen2Audio(Family):
    preload = "feature_extractor"

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        return Settings({"audio": processor.audio_token}, extractor_values(processor))

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"audio": _Sounds(Extractor(**values), Layout(tokenizer, self.placeholders["audio"]))}
