"""Choose which frames of a clip to use. A family may override how they are counted and spaced."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec import Struct

from foveal.media.content import Clip
from foveal.media.item import MAX_UNITS, MediaError
from foveal.media.options import FLAG, SAMPLING_KEYS

FRAME_KEYS = SAMPLING_KEYS | {"do_sample_frames": FLAG}
_DEFAULT_FRAMES = 32  # if the processor sets no count


class FrameSampling(Struct, frozen=True, kw_only=True):
    sample: bool  # on by default, since every frame of a real clip would not fit in the context
    fps: float | None  # None unless a caller set it
    num_frames: int | None  # None unless a caller set it
    default_fps: float | None = None  # for a file, when the caller set neither
    default_frames: int = _DEFAULT_FRAMES  # the same, when there is no default rate
    min_frames: int = 1  # bounds on the count that a rate gives
    max_frames: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], **model: Any) -> Self:
        """Build it from the callers' options. `model` sets the other fields, and None keeps a default."""
        return cls(
            sample=given.get("do_sample_frames", True),
            fps=given.get("fps"),
            num_frames=given.get("num_frames"),
            **{name: value for name, value in model.items() if value is not None},
        )

    @property
    def frame_limit(self) -> int:
        """The most frames that are taken from a file. A list of frames has as many as its caller sent."""
        if not self.sample:
            return MAX_UNITS
        if self.num_frames:
            return self.rounded(self.num_frames) if self._is_a_count else self.num_frames
        return (
            min(self.max_frames or MAX_UNITS, MAX_UNITS)
            if self.fps or self.default_fps
            else self.default_frames
        )

    def choose(self, clip: Clip) -> tuple[int, ...]:
        total, fps = clip.frames, None if self._is_a_count else self.fps or self.default_fps
        if not self.sample:
            count = total
        elif clip.sampled:
            count = self.num_frames or total
        elif not fps:
            count = self.rounded(self.num_frames or self.default_frames)
        else:
            count = min(self.count_at(fps, clip), self.num_frames or total)
        count = max(min(count, total), 1)
        check_frames(count)
        if count == total and (clip.sampled or not self.sample):
            return tuple(range(total))
        if fps and not clip.sampled and count == self.count_at(fps, clip):
            return tuple(self.indices_at(fps, clip, count))
        return tuple(self.indices(total, count))

    def rate_of(self, clip: Clip) -> float:
        return clip.rate or self.fps or 1

    def seconds_of(self, clip: Clip, frames: Sequence[int]) -> list[float]:
        """When these frames are shown, from the start of the whole clip."""
        numbers = (clip.positions[frame] if clip.positions else clip.first + frame for frame in frames)
        return [number / self.rate_of(clip) for number in numbers]

    def rounded(self, count: int) -> int:
        return count

    def count_at(self, fps: float, clip: Clip) -> int:
        count = max(int(clip.frames / self.rate_of(clip) * fps), self.min_frames)
        return min(count, self.max_frames or count, clip.frames)

    def indices(self, total: int, count: int) -> Sequence[int]:
        return [number * total // count for number in range(count)]

    def indices_at(self, fps: float, clip: Clip, count: int) -> Sequence[int]:
        return self.indices(clip.frames, count)

    @property
    def _is_a_count(self) -> bool:
        return bool(self.num_frames and not self.fps)


def check_frames(count: int) -> None:
    if count > MAX_UNITS:
        raise MediaError(f"would be {count} frames, above the limit of {MAX_UNITS}; set num_frames")
