"""Which of a clip's frames are taken. A family overrides how they are counted and spaced."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec import Struct

from foveal.media.content import Clip
from foveal.media.item import MAX_UNITS, MediaError
from foveal.media.options import FLAG, SAMPLING_KEYS

FRAME_KEYS = SAMPLING_KEYS | {"do_sample_frames": FLAG}
_USUAL_FRAMES = 32  # where the processor names no count


class Sampling(Struct, frozen=True, kw_only=True):
    sample: bool  # true unless stated: some processors take every frame, which no real clip's context holds
    fps: float | None  # these two as stated, or None
    num_frames: int | None
    usual_fps: float | None = None  # for a file, when neither is stated
    usual_frames: int = _USUAL_FRAMES  # the same, without a usual rate
    least: int = 1  # these two bound what a rate gives
    most: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], **model: Any) -> Self:
        """`model` has the other fields, where None stands for their default."""
        return cls(
            sample=given.get("do_sample_frames", True),
            fps=given.get("fps"),
            num_frames=given.get("num_frames"),
            **{name: value for name, value in model.items() if value is not None},
        )

    @property
    def most_frames(self) -> int:
        """Of a file. A list has as many as its caller gave."""
        if not self.sample:
            return MAX_UNITS
        if self.num_frames:
            return self.rounded(self.num_frames) if self._is_a_count else self.num_frames
        return min(self.most or MAX_UNITS, MAX_UNITS) if self.fps or self.usual_fps else self.usual_frames

    def choose(self, clip: Clip) -> tuple[int, ...]:
        total, fps = clip.frames, None if self._is_a_count else self.fps or self.usual_fps
        if not self.sample:
            count = total
        elif clip.sampled:
            count = self.num_frames or total
        elif not fps:
            count = self.rounded(self.num_frames or self.usual_frames)
        else:
            count = min(self.count_at(fps, clip), self.num_frames or total)
        count = max(min(count, total), 1)
        check_frames(count)
        if count == total and (clip.sampled or not self.sample):
            return tuple(range(total))
        if fps and not clip.sampled and count == self.count_at(fps, clip):
            return tuple(self.spread_at(fps, clip, count))
        return tuple(self.spread(total, count))

    def rate_of(self, clip: Clip) -> float:
        return clip.rate or self.fps or 1

    def seconds_of(self, clip: Clip, frames: Sequence[int]) -> list[float]:
        return [(clip.positions[frame] if clip.positions else frame) / self.rate_of(clip) for frame in frames]

    def rounded(self, count: int) -> int:
        return count

    def count_at(self, fps: float, clip: Clip) -> int:
        count = max(int(clip.frames / self.rate_of(clip) * fps), self.least)
        return min(count, self.most or count, clip.frames)

    def spread(self, total: int, count: int) -> Sequence[int]:
        return [number * total // count for number in range(count)]

    def spread_at(self, fps: float, clip: Clip, count: int) -> Sequence[int]:
        return self.spread(clip.frames, count)

    @property
    def _is_a_count(self) -> bool:
        return bool(self.num_frames and not self.fps)


def check_frames(count: int) -> None:
    if count > MAX_UNITS:
        raise MediaError(f"would be {count} frames, above the limit of {MAX_UNITS}; set num_frames")
