"""Qwen2-Audio: an audio item is one window of up to 30 seconds, with one embedding row for every 40 ms."""

from collections.abc import Mapping
from typing import Any

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Plan
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.spectrum import Extractor, Spectrum
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.sounds import Sounds, extractor_values

_FRAMES_PER_ROW = 4


class _Sounds(Sounds):
    def __init__(self, extractor: Extractor, builder: PlanBuilder) -> None:
        super().__init__(extractor)
        self._builder = builder

    def rows(self, spectrum: Spectrum) -> int:
        return (spectrum.form[0] + 1) // _FRAMES_PER_ROW

    def lay_out(self, rows: int, spectrum: Spectrum, pixel_bytes: int) -> Plan:
        return self._builder.plan(self._builder.row, [rows], spectrum, pixel_bytes=pixel_bytes)


class Qwen2Audio(Family):
    preload = "feature_extractor"

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        return Settings({"audio": processor.audio_token}, extractor_values(processor))

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"audio": _Sounds(Extractor(**values), PlanBuilder(tokenizer, self.placeholders["audio"]))}
