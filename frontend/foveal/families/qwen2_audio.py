"""Qwen2-Audio: a sound is one window of up to 30 seconds, and takes a row for every 40 ms."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from foveal.families.base import Family, Planner, Settings
from foveal.families.layout import Layout
from foveal.families.processing import Source
from foveal.families.spectrum import Extractor, Spectrum, extractor_class
from foveal.media.content import Sound
from foveal.media.item import MediaError, Modality, Plan
from foveal.media.options import FLAG, Stated, fixed, values_of
from foveal.tokenizer import Tokenizer
from foveal_shared.config import Budget

_FRAMES_PER_ROW = 4


class _Options(Struct, frozen=True):
    normalize: bool
    truncate: bool


class _Sounds(Planner[Sound, _Options]):
    def __init__(self, extractor: Extractor, layout: Layout) -> None:
        self._extractor, self._layout = extractor, layout
        self._window = extractor.chunk_length * extractor.sampling_rate
        of_one_call = {
            "truncation": FLAG,
            "padding": fixed("max_length"),
            "max_length": fixed(self._window),
            "pad_to_multiple_of": fixed(1),
            "return_attention_mask": fixed(True),
        }
        self.keys = {
            "sampling_rate": fixed(extractor.sampling_rate, "the weights' rate, to which sound is resampled"),
            "do_normalize": FLAG,
            **{name: key._replace(scoped_only=True) for name, key in of_one_call.items()},
        }

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        return _Options(given.get("do_normalize", False), given.get("truncation", False))

    def plan(self, facts: Sound, options: _Options) -> Plan:
        extractor = self._extractor
        samples = math.ceil(round(facts.seconds * extractor.sampling_rate, 3))
        if samples > self._window and not options.truncate:
            raise MediaError(
                f"is {facts.seconds:g} s long, and this model hears {extractor.chunk_length} s; "
                'send it in parts, or cut it with {"audio_kwargs": {"truncation": true}}'
            )
        spectrum = Spectrum(extractor, min(samples, self._window), options.normalize)
        if not (rows := _rows(spectrum)):
            raise MediaError(f"is {facts.seconds:g} s long, which is too short for one token")
        size = 4 * extractor.feature_size * self._window // extractor.hop_length
        return self._layout.plan(self._layout.row, [rows], spectrum, pixel_bytes=size)

    def budget(self, options: _Options) -> Budget:
        rows = _rows(Spectrum(self._extractor, self._window, options.normalize))
        return Budget(rows, rows)


def _rows(spectrum: Spectrum) -> int:
    return (spectrum.form[0] + 1) // _FRAMES_PER_ROW


class Qwen2Audio(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        values = {name: getattr(processor.feature_extractor, name) for name in Extractor.__struct_fields__}
        return Settings({"audio": processor.audio_token}, values)

    def make_planners(
        self, values: Mapping[str, Any], tokenizer: Tokenizer, source: Source
    ) -> Mapping[Modality, Planner[Any, Any]]:
        return {"audio": _Sounds(Extractor(**values), Layout(tokenizer, self.placeholders["audio"]))}

    @staticmethod
    def preload(source: Source) -> None:
        extractor_class()
