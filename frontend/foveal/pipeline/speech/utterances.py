"""Cut sound into utterances as it arrives. Speech stands well above the last seconds' quietest level."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.pipeline.speech.pauses import voice_levels

_FRAME_SECONDS = 0.05
_FLOOR_FRAMES = 100  # the noise is the quietest of so many
_LOOK_BACK_FRAMES = 20  # a sound that begins in a word shows no floor until the word ends
_LEAST_FRAMES = 2  # one is a click
_FAINTEST_DECIBELS = -60
_RANGE_DECIBELS = 20  # above the floor, at a threshold of 1
# An utterance must fit Whisper's window. One that is this long is cut at the quietest of its last frames.
_MOST_FRAMES, _CUT_FRAMES = 560, 60

Signal = NDArray[np.float32]


class Rule(NamedTuple):
    threshold: float = 0.5
    padding_seconds: float = 0.3
    silence_seconds: float = 0.5


class Began(NamedTuple):
    seconds: float


class Ended(NamedTuple):
    seconds: float
    samples: Signal


class Utterances:
    """Times count from the first sample that was added. Without a `rule`, only `take` ends an utterance."""

    def __init__(self, rate: int, rule: Rule | None, seconds: float = 0) -> None:
        self.rate, self.rule = rate, rule
        self.is_speaking = False
        self._size, self._start = round(rate * _FRAME_SECONDS), seconds  # when the first kept frame begins
        self._frames: list[Signal] = []
        self._levels: list[float] = []
        self._recent: deque[float] = deque(maxlen=_FLOOR_FRAMES)
        self._rest: Signal = np.zeros(0, np.float32)
        self._quiet = 0  # frames since the last loud one

    @property
    def held(self) -> int:
        return len(self._frames) * self._size + len(self._rest)

    @property
    def seconds(self) -> float:
        return self._start + self.held / self.rate

    def add(self, samples: Signal) -> list[Began | Ended]:
        samples, events = np.concatenate([self._rest, samples]), list[Began | Ended]()
        levels = voice_levels(samples, self._size, self.rate).tolist()
        self._rest = samples[len(levels) * self._size :].copy()
        for number, level in enumerate(levels):
            self._frames.append(samples[number * self._size :][: self._size].copy())
            self._levels.append(level)
            self._recent.append(level)
            if self.rule:
                loud = max(min(self._recent) + self.rule.threshold * _RANGE_DECIBELS, _FAINTEST_DECIBELS)
                events += (self._follow if self.is_speaking else self._listen)(self.rule, loud)
        return events

    def take(self) -> Ended:
        """End the utterance here, with all that is held."""
        ended = Ended(self.seconds, np.concatenate([*self._frames, self._rest]))
        self._start, self._frames, self._levels = ended.seconds, [], []
        self._rest, self.is_speaking = self._rest[:0], False
        return ended

    def _listen(self, rule: Rule, loud: float) -> list[Began | Ended]:
        padding = round(rule.padding_seconds / _FRAME_SECONDS)
        self._cut(max(len(self._frames) - _LOOK_BACK_FRAMES - padding, 0))
        heard = [number for number, level in enumerate(self._levels) if level > loud]
        if len(heard) < _LEAST_FRAMES:
            return []
        self.is_speaking, self._quiet = True, len(self._frames) - 1 - heard[-1]
        self._cut(max(heard[0] - padding, 0))
        return [Began(self._start)]

    def _follow(self, rule: Rule, loud: float) -> list[Began | Ended]:
        self._quiet = 0 if self._levels[-1] > loud else self._quiet + 1
        if self._quiet and self._quiet * _FRAME_SECONDS >= rule.silence_seconds:
            self.is_speaking, samples = False, np.concatenate(self._cut(len(self._frames)))
            return [Ended(self._start, samples)]
        if len(self._frames) < _MOST_FRAMES:
            return []
        quietest = len(self._frames) - _CUT_FRAMES + int(np.argmin(self._levels[-_CUT_FRAMES:]))
        samples = np.concatenate(self._cut(quietest + 1))
        return [Ended(self._start, samples), Began(self._start)]

    def _cut(self, count: int) -> list[Signal]:
        """Remove the first frames, and return them."""
        frames = self._frames[:count]
        del self._frames[:count], self._levels[:count]
        self._start += count * self._size / self.rate
        return frames
