"""Read a video file's frames, through PyAV. This runs in the media workers.

Headers and indexes are often wrong or absent, so neither counting nor seeking relies on them. Both walk
the packets, which costs little beside decoding, and only those that a wanted frame needs are decoded.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.media.content import Clip, FileData
from foveal.media.item import MAX_PIXELS, MAX_SECONDS, MediaError, check_pixels
from foveal.media.workers.containers import open_container
from foveal.media.workers.kinds import describe
from foveal.media.workers.screen import Screen

_LEAST_UNEVEN_RATE = 10
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,ogg,asf,mxf,dv,ivf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu"
_DEFAULT_RATE = 25
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha plane


class Timeline:
    """A clip as frames at a steady rate. An uneven one, like a screen recording, is read at even times."""

    def __init__(self, times: Sequence[float], last: float, declared_rates: Iterable[float] = ()) -> None:
        """`times` are when the frames appear, in seconds from 0. `last` is how long the last is shown."""
        duration = times[-1] + last
        if duration > MAX_SECONDS:
            raise MediaError(f"is {duration:.0f} s long, above the limit of {MAX_SECONDS} s")
        self._times: list[float] | None = None  # counted in frames of the clip; only if the rate is uneven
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
        """The number of the file's frame that is on screen at the time of this frame of the clip."""
        return frame if self._times is None else bisect_right(self._times, frame) - 1


@dataclass(frozen=True)
class _Index:
    timeline: Timeline
    stamps: list[int] | None  # ascending timestamps of the shown frames; None if the file's are of no use
    keyframes: list[tuple[int, int]]  # timestamp and packet number, ascending
    has_sound: bool


def probe(data: FileData) -> Clip:
    index = _walk(data)
    return replace(index.timeline.clip, has_sound=index.has_sound)


def decode(data: FileData, frames: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    """Decode the frames with these ascending numbers, upright and in sRGB."""
    index = _walk(data)
    with _opened(data) as (container, stream):
        player, screen = _Player(container, stream, index), Screen(stream, data)
        for frame in frames:
            yield screen.show(player.advance(index.timeline.shown_at(frame)))


@contextmanager
def _opened(data: FileData) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_container(data, _CONTAINERS, max_pixels=str(MAX_PIXELS)) as container:
        if container is None:
            kind = describe(data) or "not a video in a format that can be read"
            kind = "a damaged or unfinished video" if kind == "a video" else kind
            raise MediaError(f"is {kind}; send MP4, MOV, WebM, MKV, AVI or MPEG-TS")
        streams = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
        if not streams:
            raise MediaError("has no video stream")
        stream = best if (best := container.streams.best("video")) in streams else streams[0]
        assert isinstance(stream, av.VideoStream)
        if stream.codec_context is None:
            raise MediaError("is a video in a codec that cannot be decoded")
        check_pixels(stream.width or 1, stream.height or 1)
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise MediaError(f"is a damaged video: {error.strerror}") from error


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    """List the packets that a player could use: from the first keyframe, to where the file breaks off."""
    begun = False
    try:
        for packet in container.demux(stream):
            begun = begun or packet.is_keyframe
            if begun and packet.size and not packet.is_corrupt:
                yield packet
    except (av.InvalidDataError, IndexError):  # PyAV raises the second at the end, if a stream began late
        if not begun:
            raise


def _walk(data: FileData) -> _Index:
    with _opened(data) as (container, stream):
        has_sound = bool(container.streams.audio)
        packets = [(p.pts, p.duration, p.is_keyframe, p.is_discard) for p in _packets(container, stream)]
        rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate and rate > 0]
        tick = float(stream.time_base or 0)
        # AVI stores frames in decoding order and has no stamps. FFmpeg makes some up.
        reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
    frame_seconds = 1 / (rates[0] if rates else _DEFAULT_RATE)
    # An edit list hides packets, though the frames that it shows may need them.
    count = sum(not hidden for *_, hidden in packets)
    if not count:
        raise MediaError("is a video without frames")
    durations = {pts: length for pts, length, _, hidden in packets if pts is not None and not hidden}
    if reordered or not tick or len(durations) < count:
        times = [number * frame_seconds for number in range(count)]
        return _Index(Timeline(times, frame_seconds, rates), None, [], has_sound)
    keyframes = sorted((pts, n) for n, (pts, _, key, _) in enumerate(packets) if key and pts is not None)
    # What is shown before the first keyframe needs packets that are not there.
    stamps = sorted(pts for pts in durations if not keyframes or pts >= keyframes[0][0]) or sorted(durations)
    last = max(durations[stamps[-1]] or 0, 0) * tick or frame_seconds
    timeline = Timeline([(pts - stamps[0]) * tick for pts in stamps], last, rates)
    return _Index(timeline, stamps, keyframes, has_sound)


class _Player:
    """Moves forward through a stream, and jumps to a keyframe wherever that saves decoding."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, index: _Index) -> None:
        self._codec, self._index = stream.codec_context, index
        has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
        if has_alpha and (name := _ALPHA_DECODERS.get(self._codec.name)):
            self._codec = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        self._codec.thread_count = 1  # the media workers run side by side, and beside the engine
        self._packets = _packets(container, stream)
        self._taken = self._seen = 0  # packets, and frames
        self._ready: deque[av.VideoFrame] = deque()
        self._current: av.VideoFrame | None = None
        self._ended = False

    def advance(self, number: int) -> av.VideoFrame:
        """Decode the file's frame of this number. If it is damaged, take the next good one, or the last."""
        stamp = None if self._index.stamps is None else self._index.stamps[number]
        if stamp is not None:
            self._jump(stamp)
        while not self._reached(number, stamp) and (self._ready or not self._ended):
            if self._ready:
                self._current, self._seen = self._ready.popleft(), self._seen + 1
            else:
                self._feed(stamp)
        if self._current is None:
            raise MediaError(f"is a damaged video: frame {number} cannot be decoded")
        return self._current

    def _reached(self, number: int, stamp: int | None) -> bool:
        if stamp is None or self._current is None:
            return stamp is None and self._seen > number
        return self._current.pts is not None and self._current.pts >= stamp

    def _jump(self, stamp: int) -> None:
        before = bisect_right(self._index.keyframes, stamp, key=lambda keyframe: keyframe[0])
        if before and (start := self._index.keyframes[before - 1][1]) > self._taken:
            deque(islice(self._packets, start - self._taken), maxlen=0)
            self._taken, self._current = start, None
            self._ready.clear()
            self._codec.flush_buffers()

    def _feed(self, stamp: int | None) -> None:
        packet = next(self._packets, None)
        self._taken, self._ended = self._taken + 1, packet is None
        # Only in H.264 does "not a reference" mean that no other frame needs this one.
        if packet is not None and stamp is not None and self._codec.name == "h264":
            self._codec.skip_frame = "NONREF" if packet.pts is not None and packet.pts < stamp else "DEFAULT"
        with suppress(av.InvalidDataError):  # players go on past a damaged packet
            self._ready += self._codec.decode(packet)
