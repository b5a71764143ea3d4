"""Read a sound file as one channel at a model's rate, through PyAV. This runs in the media workers."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby

import av
import numpy as np
from numpy.typing import NDArray

from foveal.media.content import FileData, Sound
from foveal.media.item import MediaError
from foveal.media.options import SOUNDTRACK_KEY
from foveal.media.workers.containers import open_container
from foveal.media.workers.kinds import describe

_MAX_SECONDS = 3600
_LOUDEST = 2**16  # full scale is 1, though some programs write the values of 16-bit integers as floats
_CONTAINERS = (
    "wav,w64,mp3,flac,ogg,mov,matroska,aac,loas,aiff,caf,au,amr,asf,avi,flv,mpegts,mpeg,mxf,dv,"
    "ac3,eac3,dts,truehd,wv,ape,tta,nistsphere"
)


def probe(data: FileData) -> Sound:
    """Decode the sound to measure it, since a header may guess, or include the codec's padding."""
    seconds = _seconds(data, _MAX_SECONDS)
    if seconds > _MAX_SECONDS:
        raise MediaError(f"is longer than the limit of {_MAX_SECONDS} s")
    if not seconds:
        raise MediaError("is a sound file without samples")
    return Sound(float(seconds))


def probe_soundtrack(data: FileData, until: float) -> Sound:
    """Measure the sound of a video or an animation, which may have none."""
    with open_container(data, _CONTAINERS) as container:
        stream = container and container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            return Sound(0)
        if stream.codec_context is None:
            advice = f'leave it out with {{"{SOUNDTRACK_KEY}": false}}'
            raise MediaError(f"has sound in a codec that cannot be decoded; {advice}")
    return Sound(float(_seconds(data, until)))


def decode(data: FileData, rate: int, length: int, start: float = 0) -> NDArray[np.float32]:
    """Decode `length` samples from `start` seconds on, as the mean of the channels."""
    samples, filled, skipped = np.zeros(length, np.float32), 0, round(start * rate)
    for frame in _resampled(_frames(data), rate):
        channels = frame.to_ndarray().reshape(frame.samples, -1)[skipped:][: length - filled]
        skipped = max(skipped - frame.samples, 0)
        if not (np.abs(channels) <= _LOUDEST).all():
            raise MediaError("has samples that are not numbers, or far outside -1 to 1")
        samples[filled : filled + len(channels)] = channels.mean(1)
        if (filled := filled + len(channels)) == length:
            break
    return samples


def _seconds(data: FileData, limit: float) -> Fraction:
    """Count the seconds, and stop once they pass the limit."""
    seconds = Fraction()
    for frame in _frames(data):
        if (seconds := seconds + Fraction(frame.samples, frame.sample_rate)) > limit:
            break
    return seconds


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Resample the frames. A stream may change its format midway, which needs a new resampler."""
    try:
        for _, alike in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
            resampler = av.AudioResampler("flt", rate=rate)
            for frame in chain(alike, [None]):
                yield from resampler.resample(frame)
    except av.FFmpegError as error:
        raise MediaError(f"cannot be resampled: {error.strerror}") from error


def _frames(data: FileData) -> Iterator[av.AudioFrame]:
    with open_container(data, _CONTAINERS) as container:
        if container is None:
            kind = describe(data) or "not sound in a format that can be read"
            kind = {"a sound file": "a damaged sound file", "a damaged image": "an image"}.get(kind, kind)
            raise MediaError(f"is {kind}; send WAV, MP3, FLAC, Ogg, M4A or WebM")
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            raise MediaError("has no sound")
        if stream.codec_context is None:
            raise MediaError("is sound in a codec that cannot be decoded")
        with suppress(av.FFmpegError, IndexError):  # a file that was cut off is read as far as it goes
            for packet in container.demux(stream):
                with suppress(av.InvalidDataError):  # players go on past a damaged packet
                    yield from (frame for frame in packet.decode() if frame.samples and frame.sample_rate)
