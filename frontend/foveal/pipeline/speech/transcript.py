"""What a transcription gives, and its two subtitle formats."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, field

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


@dataclass
class Transcript:
    seconds: float = 0
    language: str = "english"
    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    # Over all the windows. All but the last leave out the steps that only detect a language or silence.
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


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
