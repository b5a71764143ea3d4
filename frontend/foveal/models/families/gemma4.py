"""Gemma 4: a picture is resized to fill a budget of tokens, and a sound is heard 30 seconds at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip, Size, Sound
from foveal.media.item import MAX_PIXELS, MediaError, Modality, Plan
from foveal.media.options import BUDGET_KEYS, FLAG, SOUNDTRACK_KEY, Key, Stated, fixed, values_of
from foveal.media.transforms.mel_windows import MelSettings, MelWindows
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Facts, Family, Options, PlanBuilder, Planner, Planners, Settings
from foveal.models.families.frames import FRAME_KEYS, FrameSampling
from foveal.models.families.tensors import PIXELS, ItemTiles, PaddedPacker, Sliced, Tensors, Values
from foveal_shared.config import Budget

_BUDGETS = (70, 140, 280, 560, 1120)  # the values of `max_soft_tokens` that the model was trained with
_BUDGET_KEY = Key(Literal[_BUDGETS], "70, 140, 280, 560 or 1120, the counts that this model takes")
_FIXED = ("patch_size", "pooling_kernel_size")
_WINDOW_SECONDS, _MOST_SECONDS = 30, 600
_FRAMES_PER_ROW = 4


class _Sizing(Struct, frozen=True):
    views: Views
    most_rows: int


class _ImagePacker(PaddedPacker):
    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        return self._with_positions(items, values, "image_position_ids")

    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        tensors = self._with_positions(items, values, "pixel_position_ids")
        return Sliced(tensors, tuple(tensors), {})

    def _with_positions(self, items: Sequence[ItemTiles], values: Values, name: str) -> Tensors:
        """A patch's position is its column and its line, and that of padding is -1."""
        pixels, shapes = self._padded(items, values)
        positions = np.full((*pixels.shape[:2], 2), -1, np.int64)
        for out, (height, width) in zip(positions, shapes, strict=True):
            out[: height * width, 1], out[: height * width, 0] = np.divmod(np.arange(height * width), width)
        return {PIXELS: pixels, name: positions}


class _VideoPacker(_ImagePacker):
    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        frames = self._with_positions(items, values, "pixel_position_ids_videos")
        return Sliced.of_tiles(frames, "video_frame_counts", items)


class _Pictures(Planner[Facts, Options]):
    _packer_type = _ImagePacker

    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        self._defaults, self._builder = defaults, builder
        self.packer = self._packer_type(defaults["patch_size"], defaults["pooling_kernel_size"], _BUDGETS)
        self._cell: int = defaults["patch_size"] * defaults["pooling_kernel_size"]
        self._text = f"{defaults['start']}{builder.row}{defaults['end']}"
        self.keys: dict[str, Key] = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            **{name: fixed(defaults[name]) for name in _FIXED},
            "do_resize": fixed(True),
            "max_soft_tokens": _BUDGET_KEY,
        }

    def _sizing(self, given: Mapping[str, Any]) -> _Sizing:
        """`max_pixels` lowers `max_soft_tokens` to the largest value within it, or to the smallest."""
        most = given.get("max_soft_tokens", self._defaults["max_soft_tokens"])
        most = min(most, given.get("max_pixels", MAX_PIXELS) // self._cell**2)
        within = [rows for rows in _BUDGETS if rows <= most]
        return _Sizing(Views.of(self._defaults, given), max(within, default=_BUDGETS[0]))

    def _fit(self, size: Size, sizing: _Sizing) -> tuple[Views, int]:
        """Return the transform and the rows. A picture also grows to its budget, and a strip is squeezed."""
        cell, most = self._cell, sizing.most_rows
        scale = math.sqrt(most * cell**2 / (size.height * size.width))
        lines, columns = (math.floor(scale * side / cell) for side in (size.height, size.width))
        if not lines:
            lines, columns = 1, min(size.width // size.height, most)
        elif not columns:
            lines, columns = min(size.height // size.width, most), 1
        return sizing.views.taking((Size(lines * cell, columns * cell),)), lines * columns


class _Images(_Pictures[Size, _Sizing]):
    def resolve(self, stated: Mapping[str, Stated]) -> _Sizing:
        return self._sizing(values_of(stated))

    def plan(self, facts: Size, options: _Sizing) -> Plan:
        views, rows = self._fit(facts, options)
        return self._builder.plan(self._text, [rows], views, pixel_bytes=views.nbytes)

    def budget(self, options: _Sizing) -> Budget:
        return Budget(options.most_rows, options.most_rows)


class _ClipOptions(Struct, frozen=True):
    sizing: _Sizing
    sampling: FrameSampling


class _Videos(_Pictures[Clip, _ClipOptions]):
    """Each frame is a unit, after its time in minutes and seconds."""

    needs_frame_size = True
    _packer_type = _VideoPacker

    def __init__(self, defaults: Defaults, builder: PlanBuilder, hears: bool) -> None:
        super().__init__(defaults, builder)
        soundtrack = FLAG if hears else fixed(False, "since this checkpoint has no audio tower")
        self.keys |= {**FRAME_KEYS, SOUNDTRACK_KEY: soundtrack}

    def resolve(self, stated: Mapping[str, Stated]) -> _ClipOptions:
        given, defaults = values_of(stated), self._defaults
        sampling = FrameSampling.of(given, default_fps=defaults["fps"], default_frames=defaults["num_frames"])
        return _ClipOptions(self._sizing(given), sampling)

    def plan(self, facts: Clip, options: _ClipOptions) -> Plan:
        assert facts.size is not None
        frames = options.sampling.choose(facts)
        views, rows = self._fit(facts.size, options.sizing)
        times = (divmod(int(seconds), 60) for seconds in options.sampling.seconds_of(facts, frames))
        text = " ".join(f"{minutes:02}:{seconds:02} {self._text}" for minutes, seconds in times)
        size = views.nbytes * len(frames)
        return self._builder.plan(text, [rows] * len(frames), views, frames=frames, pixel_bytes=size)

    def budget(self, options: _ClipOptions) -> Budget:
        frames, rows = options.sampling.frame_limit, options.sizing.most_rows
        return Budget(frames * rows, rows, frames)


class _Sounds(Planner[Sound, bool]):
    """Each window is a unit, written as a sound of its own. The one option is `truncation` to the first."""

    def __init__(self, values: Mapping[str, Any], builder: PlanBuilder) -> None:
        self._mel, self._builder = MelSettings.of(values["mel"]), builder
        self._text = f"{values['start']}{builder.row}{values['end']}"
        self._window = _WINDOW_SECONDS * self._mel.sampling_rate
        call_options = {"truncation": FLAG, "max_length": fixed(self._window)}
        self.keys = {
            "sampling_rate": fixed(self._mel.sampling_rate, "the weights' rate, to which sound is resampled"),
            **{name: key._replace(scoped_only=True) for name, key in call_options.items()},
        }

    def resolve(self, stated: Mapping[str, Stated]) -> bool:
        return bool(values_of(stated).get("truncation"))

    def plan(self, facts: Sound, options: bool) -> Plan:
        if facts.seconds > _MOST_SECONDS and not options:
            raise MediaError(
                f"has more than the {_MOST_SECONDS} s of sound that this model hears; send it in parts, keep "
                f'the first {_WINDOW_SECONDS} s with {{"audio_kwargs": {{"truncation": true}}}}, or leave '
                f'out a video\'s sound with {{"{SOUNDTRACK_KEY}": false}}'
            )
        windows = self._windows(facts, options)
        if not (rows := _rows(windows)):
            raise MediaError(f"is {facts.seconds:g} s long, which is too short for one token")
        return self._builder.plan(self._text * len(rows), rows, windows, pixel_bytes=windows.nbytes)

    def budget(self, options: bool) -> Budget:
        rows = _rows(self._windows(Sound(_MOST_SECONDS), options))
        return Budget(sum(rows), rows[0])

    def _windows(self, sound: Sound, truncate: bool) -> MelWindows:
        samples = sound.samples_at(self._mel.sampling_rate)
        return MelWindows(self._mel, min(samples, self._window) if truncate else samples, self._window)


def _rows(windows: MelWindows) -> list[int]:
    return [math.ceil(frames / _FRAMES_PER_ROW) for frames in windows.frames]


class Gemma4(Family):
    preload = "feature_extractor"

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        names, ends = (*_FIXED, "max_soft_tokens"), {"start": processor.boi_token, "end": processor.eoi_token}
        placeholders: dict[Modality, str] = {"image": processor.image_token, "video": processor.video_token}
        values = {
            "image": {**pixel_defaults(processor.image_processor, *names), **ends},
            "video": {**pixel_defaults(processor.video_processor, *names, "fps", "num_frames"), **ends},
        }
        if config.audio_config is not None:
            placeholders["audio"] = processor.audio_token
            mel = MelSettings.values_of(processor.feature_extractor)
            values["audio"] = {"mel": mel, "start": processor.boa_token, "end": processor.eoa_token}
        return Settings(placeholders, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        builders = {modality: PlanBuilder(tokenizer, row) for modality, row in self.placeholders.items()}
        planners: dict[Modality, Planner[Any, Any]] = {
            "image": _Images(values["image"], builders["image"]),
            "video": _Videos(values["video"], builders["video"], hears="audio" in values),
        }
        if "audio" in values:
            planners["audio"] = _Sounds(values["audio"], builders["audio"])
        return planners
