"""A transcript with its subtitle formats, and how Whisper's timestamp tokens divide it into segments."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec import Struct


class Segment(Struct, frozen=True, kw_only=True):
    """OpenAI's fields. Times are in seconds, and the last three fields are those of the segment's window."""

    id: int
    seek: int  # the window's start, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(Struct, frozen=True):
    word: str
    start: float
    end: float


@dataclass
class Transcript:
    seconds: float = 0
    language: str = "english"
    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    # Sums over the windows. Only `encoded_tokens` includes the requests that detect a language or silence.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    sound_tokens: int = 0
    encoded_tokens: int = 0

    def as_srt(self) -> str:
        cues = enumerate(self._cues(","), 1)
        return "".join(
            f"{number}\n{times}\n{text.replace('-->', '->')}\n\n" for number, (times, text) in cues
        )

    def as_vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(
            f"{times}\n{html.escape(text, False)}\n\n" for times, text in self._cues(".")
        )

    def _cues(self, point: str) -> Iterator[tuple[str, str]]:
        for segment in self.segments:
            times = f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"
            yield times, " ".join(segment.text.split())


class Timed(Struct, frozen=True):
    start: int
    end: int
    tokens: Sequence[int]


def split_window(tokens: Sequence[int], first: int, length: int) -> tuple[list[Timed], int]:
    """Split a window's tokens into segments, and say where the next window starts.

    `first` is the token of the first timestamp, and times count timestamps from the window's start. Two
    timestamps in a row separate segments. An unfinished last segment is dropped, and starts the next window.
    """
    cuts = [index for index, pair in enumerate(pairwise(tokens), 1) if min(pair) >= first]
    is_closed = len(tokens) > 1 and tokens[-2] < first <= tokens[-1]
    if not cuts:
        start = max(tokens[0] - first, 0) if tokens else 0
        return [Timed(start, tokens[-1] - first if is_closed else length, tokens)], length
    runs = [tokens[start:end] for start, end in pairwise([0, *cuts, *[len(tokens)] * is_closed])]
    segments = [Timed(run[0] - first, run[-1] - first, run) for run in runs]
    return segments, length if is_closed else segments[-1].end


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
