"""Find the long pauses in a sound. Whisper invents words in them, and adds their time to the next sentence.

A pause is quiet and steady, as silence, hiss and hum are. Speech is never steady, however quiet it is.
"""

from bisect import bisect_right

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_FRAME_SECONDS = 0.1
_LEAST_FRAMES = 20
_MARGIN_FRAMES = 3  # at each end of a pause count as sound, since a word's edges are faint
_VOICE_HERTZ = 200, 4000
_STEADY_DECIBELS, _QUIET_DECIBELS, _FLOOR_DECIBELS = 4, -35, -80
_BATCH_FRAMES = 600


class Pauses:
    """The pauses of one sound. Positions are counted in samples."""

    def __init__(self, samples: NDArray[np.float32], rate: int) -> None:
        frame = round(_FRAME_SECONDS * rate)
        levels = voice_levels(samples, frame, rate)
        is_paused = np.zeros(len(levels), bool)
        if len(levels):
            runs = sliding_window_view(levels, min(_LEAST_FRAMES, len(levels)))
            is_steady = (np.ptp(runs, axis=1) < _STEADY_DECIBELS) & (runs.max(1) < _QUIET_DECIBELS)
            is_paused = np.convolve(is_steady, np.ones(runs.shape[1])) > 0
        edges = np.flatnonzero(np.diff(is_paused, prepend=False, append=False)).tolist()
        self._starts = [(edge + _MARGIN_FRAMES) * frame if edge else 0 for edge in edges[::2]]
        self._ends = [
            (edge - _MARGIN_FRAMES) * frame if edge < len(levels) else len(samples) for edge in edges[1::2]
        ]

    def next_sound(self, position: int) -> int:
        """The end of the pause that a position lies in, or else the position itself."""
        index = bisect_right(self._starts, position) - 1
        return max(position, self._ends[index]) if index >= 0 else position

    def next_pause(self, position: int) -> int | None:
        index = bisect_right(self._starts, position)
        return self._starts[index] if index < len(self._starts) else None


def voice_levels(samples: NDArray[np.float32], frame: int, rate: int) -> NDArray[np.float64]:
    """The power in the band of the voice, for each whole frame, in decibels below full scale."""
    frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
    band, taper = slice(*(hertz * frame // rate for hertz in _VOICE_HERTZ)), np.hanning(frame)
    batches = (frames[start : start + _BATCH_FRAMES] for start in range(0, len(frames), _BATCH_FRAMES))
    powers = [np.square(np.abs(np.fft.rfft(batch * taper)[:, band])).sum(1) for batch in batches]
    power = np.concatenate([np.zeros(0), *powers]) * 2 / (frame * np.square(taper).sum())
    levels: NDArray[np.float64] = 10 * np.log10(np.maximum(power, 10 ** (_FLOOR_DECIBELS / 10)))
    return levels
