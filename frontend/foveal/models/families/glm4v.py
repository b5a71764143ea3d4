"""GLM-4.1V. It resizes as Qwen does, and writes each pair of frames as an image with a timestamp."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip
from foveal.media.item import MAX_SECONDS, MAX_UNITS
from foveal.media.options import Key, Stated, count_up_to, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.frames import FrameSampling
from foveal.models.families.grids import ClipOptions, GridImages, GridVideos, grid_defaults


class _ClockSampling(FrameSampling, frozen=True, kw_only=True):
    """Samples by time. A clip longer than `max_duration` gives the frame count of that length, spread out."""

    max_duration: int

    def count_at(self, fps: float, clip: Clip) -> int:
        count = min(max(int(min(self._duration(clip), self.max_duration) * fps), 1), clip.frames)
        return count if count > MAX_UNITS else len(self.indices_at(fps, clip, count))

    def indices_at(self, fps: float, clip: Clip, count: int) -> Sequence[int]:
        duration, rate = self._duration(clip), self.rate_of(clip)
        if duration <= self.max_duration:
            fps = min(fps, 2 * rate)  # from there on, every frame is taken
            places = [number * rate / fps for number in range(max(int(duration * fps), 1))]
        elif (count := max(int(self.max_duration * fps), 1)) >= clip.frames:
            return range(clip.frames)
        else:
            places = (np.linspace(0, duration, count) * rate).tolist()
        return list(dict.fromkeys(min(math.ceil(place), clip.frames - 1) for place in places))

    def _duration(self, clip: Clip) -> float:
        return clip.frames / self.rate_of(clip)


class _Images(GridImages):
    grows_thin_pictures = counts_both_copies = True


class _Videos(GridVideos):
    extra_keys: ClassVar[Mapping[str, Key]] = {"max_duration": count_up_to(MAX_SECONDS)}

    def resolve(self, stated: Mapping[str, Stated]) -> ClipOptions:
        given = values_of(stated)
        fps, seconds = (given.get(name) or self._defaults[name] for name in ("fps", "max_duration"))
        sampling = _ClockSampling.of(
            given, default_fps=fps, max_frames=max(int(seconds * fps), 1), max_duration=seconds
        )
        cells = self._cells(given, copies=None)
        return ClipOptions(cells, sampling, given.get("min_pixels"), given.get("max_pixels"))

    def write_unit(self, start: float, end: float) -> str:
        return f"<|begin_of_image|>{self._builder.row}<|end_of_image|>{int(start)}"


class Glm4V(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        values = {
            "image": grid_defaults(processor.image_processor),
            "video": grid_defaults(processor.video_processor, "fps", "max_duration"),
        }
        return Settings({"image": processor.image_token, "video": processor.video_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        builder = PlanBuilder(tokenizer, self.placeholders["image"])
        return {"image": _Images(values["image"], builder), "video": _Videos(values["video"], builder)}
