"""Whisper: a window of audio is one unit. The decoder reads it by cross-attention, not from the prompt."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Plan
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.spectrum import Extractor, Spectrum
from foveal.models.families.base import Family, Planners, Settings
from foveal.models.families.sounds import Sounds, extractor_values
from foveal_shared.constraints import Speech

_MULTILINGUAL_TOKENS = 51865  # the English-only checkpoints have fewer


class Language(Struct, frozen=True):
    code: str
    name: str
    token: int


class Markers(Struct, frozen=True, kw_only=True):
    """The tokens that steer the decoder."""

    start: int
    previous: int  # starts the text of earlier windows
    tasks: dict[str, int]
    no_speech: int
    no_timestamps: int  # the timestamps follow it
    languages: tuple[Language, ...]  # none in an English-only model, whose prompt names no task either
    rules: Speech
    rows: int  # encoder rows in a window; a timestamp is an index into them
    alignment_heads: tuple[tuple[int, int], ...]  # the layer and head of each that follows the speech


class _Windows(Sounds):
    def __init__(self, extractor: Extractor, rows: int) -> None:
        super().__init__(extractor)
        self._rows = rows

    def rows(self, spectrum: Spectrum) -> int:
        return self._rows

    def lay_out(self, rows: int, spectrum: Spectrum, pixel_bytes: int) -> Plan:
        return Plan((), (), (rows,), spectrum, pixel_bytes)


class Whisper(Family):
    has_cross_attention = True
    preload = "feature_extractor"
    aliases = ("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
    extractor: Extractor
    markers: Markers

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        from transformers import GenerationConfig
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        vocabulary, folder = processor.tokenizer.get_vocab(), Path(config.name_or_path)
        has_file = (folder / "generation_config.json").exists()
        stated = (GenerationConfig.from_pretrained(folder) if has_file else config).to_dict()
        known = {code: name for code, name in LANGUAGES.items() if f"<|{code}|>" in vocabulary}
        multilingual = stated.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_TOKENS)
        languages = [Language(code, name, vocabulary[f"<|{code}|>"]) for code, name in known.items()]
        layers = range(config.decoder_layers // 2, config.decoder_layers)
        upper_half = product(layers, range(config.decoder_attention_heads))  # OpenAI's default
        markers = Markers(
            start=config.decoder_start_token_id,
            previous=vocabulary["<|startofprev|>"],
            tasks={task: vocabulary[f"<|{task}|>"] for task in ("transcribe", "translate")},
            no_speech=vocabulary["<|notimestamps|>"] - 1,  # its name differs between checkpoints
            no_timestamps=vocabulary["<|notimestamps|>"],
            languages=tuple(languages if multilingual else ()),
            rules=Speech(
                never=tuple(stated.get("suppress_tokens") or ()),
                never_first=tuple(stated.get("begin_suppress_tokens") or ()),
                end=processor.tokenizer.eos_token_id,
                latest_start=stated.get("max_initial_timestamp_index"),
            ),
            rows=config.max_source_positions,
            alignment_heads=tuple(
                (layer, head) for layer, head in stated.get("alignment_heads") or upper_half
            ),
        )
        return Settings(
            {}, {"extractor": extractor_values(processor), "markers": msgspec.to_builtins(markers)}
        )

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        self.extractor = Extractor(**values["extractor"])
        self.markers = msgspec.convert(values["markers"], Markers)
        return {"audio": _Windows(self.extractor, self.markers.rows)}
