"""GLM-4.1V and GLM-OCR. They resize as Qwen does, and write each pair of frames as an image with a timestamp.

GLM-OCR has GLM-4.6V's processor, which samples and stamps frames in its own way.
"""

import math
from bisect import bisect_left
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

# GLM-4.6V's frames a second, for a clip of up to so many seconds, and its most frames.
_RATES, _MOST_FRAMES = {30: 6, 300: 2, math.inf: 1}, 640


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


class _SteppedSampling(FrameSampling, frozen=True):
    """Samples by time, and a longer clip at a lower rate. A caller's `fps` replaces that rate."""

    def count_at(self, fps: float, clip: Clip) -> int:
        return len(self.indices_at(fps, clip, 0))

    def indices_at(self, fps: float, clip: Clip, count: int) -> Sequence[int]:
        duration, last = clip.frames / self.rate_of(clip), clip.frames - 1
        fps = self.fps or next(rate for seconds, rate in _RATES.items() if duration <= seconds)
        count = min(max(int(duration * fps), 1), _MOST_FRAMES)
        due = self._due(fps, clip, int(duration), count + 1)
        if len(due) == count:
            return due
        end = due[-1] if len(due) < count <= clip.frames else last
        return list(dict.fromkeys(np.linspace(0, end, count, dtype=int).tolist()))

    def _due(self, fps: float, clip: Clip, seconds: int, most: int) -> list[int]:
        """The first frame at or after each step. The steps are summed, to round as the processor's do."""
        frames, time, spacing = [0], 1 / fps, 1 / self.rate_of(clip)
        while time < seconds and len(frames) < most:
            frame = bisect_left(range(clip.frames), time, frames[-1] + 1, key=lambda n: n * spacing)
            if frame == clip.frames:
                break
            frames.append(frame)
            time += 1 / fps
        return frames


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


class _SteppedVideos(GridVideos):
    def resolve(self, stated: Mapping[str, Stated]) -> ClipOptions:
        given = values_of(stated)
        sampling = _SteppedSampling.of(given, default_fps=max(_RATES.values()), max_frames=_MOST_FRAMES)
        cells = self._cells(given, copies=None)
        return ClipOptions(cells, sampling, given.get("min_pixels"), given.get("max_pixels"))

    def write_unit(self, start: float, end: float) -> str:
        return f"<|begin_of_image|>{self._builder.row}<|end_of_image|>{start:.1f} seconds"


class Glm4V(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        values = {
            "image": grid_defaults(processor.image_processor),
            "video": grid_defaults(processor.video_processor, "fps", "max_duration"),
            "is_stepped": type(processor).__name__ == "Glm46VProcessor",
        }
        return Settings({"image": processor.image_token, "video": processor.video_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        builder = PlanBuilder(tokenizer, self.placeholders["image"])
        videos = _SteppedVideos if values["is_stepped"] else _Videos
        return {"image": _Images(values["image"], builder), "video": videos(values["video"], builder)}
