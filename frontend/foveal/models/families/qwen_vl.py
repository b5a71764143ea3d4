"""Qwen2-VL, 2.5-VL, 3-VL and 3.5. They differ in how they sample, resize and timestamp video."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip
from foveal.media.item import MAX_ROWS, MAX_UNITS, MediaError
from foveal.media.options import FLAG, Stated, count_up_to, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.frames import FrameSampling
from foveal.models.families.grids import Bounds, ClipOptions, GridImages, GridVideos, grid_defaults
from foveal_shared.messages import Grid

_START, _END = "<|vision_start|>", "<|vision_end|>"
_DEFAULT_FPS = 2  # the default of Qwen's tools
_CLIP_KEYS = {
    "min_frames": count_up_to(MAX_UNITS),
    "max_frames": count_up_to(MAX_UNITS),
    "cap_pixels_per_frame": FLAG,
    "max_video_tokens": count_up_to(MAX_ROWS),
}


class _EvenSampling(FrameSampling, frozen=True):
    def rounded(self, count: int) -> int:
        return round(count / 2) * 2 or 1

    def count_at(self, fps: float, clip: Clip) -> int:
        return super().count_at(fps, clip) // 2 * 2 or 1


class _EndToEndSampling(FrameSampling, frozen=True):
    def indices(self, total: int, count: int) -> Sequence[int]:
        return [round(place) for place in np.linspace(0, total - 1, count).tolist()]


class _Videos(GridVideos):
    extra_keys = _CLIP_KEYS

    def _options(
        self, given: Mapping[str, Any], kind: type[FrameSampling], copies: int | None
    ) -> ClipOptions:
        merged = {**self._defaults, **given}
        sampling = kind.of(
            given,
            default_fps=self._defaults["fps"] or _DEFAULT_FPS,
            min_frames=merged["min_frames"],
            max_frames=merged["max_frames"],
        )
        capped = merged["max_video_tokens"] if merged["cap_pixels_per_frame"] else None
        return ClipOptions(self._cells(given, copies), sampling, max_video_tokens=capped)


class _Qwen2Videos(_Videos):
    """`size` bounds one frame. A clip is one run of rows, with time as an axis of their positions."""

    grows_thin_pictures = False

    def resolve(self, stated: Mapping[str, Stated]) -> ClipOptions:
        return self._options(values_of(stated), _EvenSampling, copies=1)

    def bounds(self, options: ClipOptions, frames: int) -> Bounds:
        least, most = options.cells.least, options.cells.most
        if options.max_video_tokens:
            share = int(options.max_video_tokens * self._cell**2 * 0.9) * self._stack // frames
            most = max(min(most, share), int(least * 1.05))
        return Bounds(least, most)

    def write(
        self, clip: Clip, sampling: FrameSampling, frames: Sequence[int], columns: int
    ) -> tuple[str, list[Grid]]:
        text, grids = super().write(clip, sampling, frames, columns)
        step = np.float32(1)
        if (seconds := self.unit_seconds(clip, sampling, frames)) is not None:
            step = np.float32(self._defaults["tokens_per_second"]) * np.float32(seconds)
        times = np.arange(len(grids), dtype=np.float32) * step  # in the model's own precision
        if times[-1] >= 2**31:
            raise MediaError("is too long for the model's positions; check its fps and total_num_frames")
        return text, [Grid(columns, int(time), continues=unit > 0) for unit, time in enumerate(times)]

    def unit_seconds(self, clip: Clip, sampling: FrameSampling, frames: Sequence[int]) -> float | None:
        if not self._defaults["tokens_per_second"]:
            return None
        return self._stack / (len(frames) / (clip.total or clip.frames) * sampling.rate_of(clip))


class _Qwen3Videos(_Videos):
    def resolve(self, stated: Mapping[str, Stated]) -> ClipOptions:
        given = values_of(stated)
        options = self._options(given, _EndToEndSampling, copies=None)
        return replace(options, min_pixels=given.get("min_pixels"), max_pixels=given.get("max_pixels"))

    def bounds(self, options: ClipOptions, frames: int) -> Bounds:
        if options.max_video_tokens:
            cells = options.cells
            share = min(options.max_video_tokens * self._cell**2, cells.most // frames)
            options = replace(
                options, cells=replace(cells, most=max(share, int(cells.least * 1.05)) * frames)
            )
        return super().bounds(options, frames)

    def write_unit(self, start: float, end: float) -> str:
        return f"<{(start + end) / 2:.1f} seconds>{_START}{self._builder.row}{_END}"


class Qwen2VL(Family):
    videos: ClassVar[type[GridVideos]] = _Qwen2Videos

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        clock = {"tokens_per_second": getattr(config.vision_config, "tokens_per_second", None)}
        values = {
            "image": grid_defaults(processor.image_processor),
            "video": {**grid_defaults(processor.video_processor, "fps", *_CLIP_KEYS), **clock},
        }
        return Settings({"image": processor.image_token, "video": processor.video_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {
            "image": GridImages(values["image"], PlanBuilder(tokenizer, self.placeholders["image"])),
            "video": self.videos(values["video"], PlanBuilder(tokenizer, self.placeholders["video"])),
        }


class Qwen3VL(Qwen2VL):
    """Qwen3.5 has this processor too."""

    videos = _Qwen3Videos

    def strip_markers(self, text: str) -> str:
        video = self.placeholders["video"]
        return text.replace(f"{_START}{video}{_END}", video)
