"""`start` and `end`: take a range of a clip, as if it were the whole, but keep its frames' times."""

import math
from bisect import bisect_left

from msgspec import Struct
from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.media.content import Clip, Sound

_ROUNDING = 1e-6  # in frames


class TimeRange(Struct, frozen=True):
    start: float
    end: float
    fps: float | None  # the rate of a list of frames that has none
    param: str

    def of_clip(self, clip: Clip) -> Clip:
        """The frames that are shown at some time from `start` until `end`."""
        rate, numbers = clip.rate or self.fps or 1, clip.positions or range(clip.frames)
        whole_seconds = clip.duration or clip.frames / rate
        first = bisect_left(numbers, math.floor(self.start * rate + _ROUNDING))
        last = bisect_left(numbers, self.end * rate - _ROUNDING)
        if first >= last:
            raise bad_request(self.param, f"leaves no frame of a clip that lasts {whole_seconds:g} s")
        if last - first == clip.frames:
            return clip
        return replace(
            clip,
            frames=last - first,
            first=first,
            positions=clip.positions and clip.positions[first:last],
            duration=None,
            total=clip.total and max(round(clip.total * (last - first) / clip.frames), 1),
            whole_seconds=whole_seconds,
        )

    def of_sound(self, sound: Sound) -> Sound:
        return Sound(max(min(sound.seconds, self.end) - self.start, 0), self.start)
