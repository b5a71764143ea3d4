"""When a clip's frames are shown, seen as frames at a steady rate, which is what samplers expect."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from foveal.media.content import Clip
from foveal.media.item import MAX_SECONDS, MediaError

_LEAST_UNEVEN_RATE = 10


class Timeline:
    """A clip whose rate is uneven, as a screen recording's is, is read at steady instants instead."""

    def __init__(self, times: Sequence[float], last: float, declared_rates: Iterable[float] = ()) -> None:
        """`times` rise from 0, in seconds. `last` is for how long the last frame stays."""
        duration = times[-1] + last
        if duration > MAX_SECONDS:
            raise MediaError(f"is {duration:.0f} s long, above the limit of {MAX_SECONDS} s")
        self._times: list[float] | None = None  # in frames of the clip, where the rate is uneven
        mean = len(times) / duration
        for rate in (*declared_rates, mean):
            steady = all(abs(time * rate - number) < 0.5 for number, time in enumerate(times))
            if steady and abs(duration * rate - len(times)) < 1.5:
                self.clip = Clip(frames=len(times), rate=rate)
                return
        rate = max(math.ceil(mean), _LEAST_UNEVEN_RATE)
        self.clip = Clip(frames=max(round(duration * rate), 1), rate=rate)
        self._times = [time * rate - 1e-6 for time in times]

    def shown_at(self, frame: int) -> int:
        """Which of the file's frames is on screen at one of the clip's."""
        return frame if self._times is None else bisect_right(self._times, frame) - 1
