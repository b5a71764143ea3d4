"""Plan audio as one window of log-mel features, for the families that use Whisper's encoder."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from foveal.media.content import Sound
from foveal.media.item import MediaError, Plan
from foveal.media.options import FLAG, Stated, fixed, values_of
from foveal.media.transforms.spectrum import Extractor, Spectrum
from foveal.models.families.base import Planner
from foveal_shared.config import Budget


class _Options(Struct, frozen=True):
    normalize: bool
    truncate: bool


class Sounds(Planner[Sound, _Options]):
    def __init__(self, extractor: Extractor) -> None:
        self._extractor = extractor
        self._window = extractor.chunk_length * extractor.sampling_rate
        call_options = {
            "truncation": FLAG,
            "padding": fixed("max_length"),
            "max_length": fixed(self._window),
            "pad_to_multiple_of": fixed(1),
            "return_attention_mask": fixed(True),
        }
        self.keys = {
            "sampling_rate": fixed(extractor.sampling_rate, "the weights' rate, to which sound is resampled"),
            "do_normalize": FLAG,
            **{name: key._replace(scoped_only=True) for name, key in call_options.items()},
        }

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        return _Options(given.get("do_normalize", False), given.get("truncation", False))

    def plan(self, facts: Sound, options: _Options) -> Plan:
        extractor = self._extractor
        samples = facts.samples_at(extractor.sampling_rate)
        if samples > self._window and not options.truncate:
            raise MediaError(
                f"is {facts.seconds:g} s long, and this model hears {extractor.chunk_length} s; "
                'send it in parts, or cut it with {"audio_kwargs": {"truncation": true}}'
            )
        spectrum = Spectrum(extractor, min(samples, self._window), options.normalize)
        if not (rows := self.rows(spectrum)):
            raise MediaError(f"is {facts.seconds:g} s long, which is too short for one token")
        size = 4 * extractor.feature_size * self._window // extractor.hop_length
        return self.lay_out(rows, spectrum, size)

    def budget(self, options: _Options) -> Budget:
        rows = self.rows(Spectrum(self._extractor, self._window, options.normalize))
        return Budget(rows, rows)

    @abstractmethod
    def rows(self, spectrum: Spectrum) -> int: ...

    @abstractmethod
    def lay_out(self, rows: int, spectrum: Spectrum, pixel_bytes: int) -> Plan: ...


def extractor_values(processor: Any) -> dict[str, Any]:
    return {name: getattr(processor.feature_extractor, name) for name in Extractor.__struct_fields__}
