"""`python bench/video.py`: what a few frames of a long clip cost, beside decoding all of it."""

import io
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from statistics import median
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.media.resolver import OptionResolver
from foveal.media.workers import video
from foveal.models.checkpoint import load_checkpoint
from foveal.models.download import find_model

WIDTH, HEIGHT, RATE, SECONDS = 1280, 720, 30, 600
KEYFRAME_INTERVAL = 250  # x264's default
SAMPLED = 8


class VideoTimes(NamedTuple):
    """Decoding times in seconds. `worst` is for the frames that are furthest from their keyframes."""

    megabytes: float
    whole: float
    sampled: float
    worst: float

    def __str__(self) -> str:
        return (
            f"a clip of {SECONDS} s and {self.megabytes:.0f} MB: all frames {self.whole:.1f} s, "
            f"{SAMPLED} frames {self.sampled:.2f} s, the {SAMPLED} dearest {self.worst:.2f} s"
        )


def measure_video() -> VideoTimes:
    data = _long_clip()
    family = load_checkpoint(find_model(DEFAULT_MODEL)).family
    assert family is not None
    options = OptionResolver(family.planners, {"num_frames": SAMPLED}, None).resolve("video", [], "video")
    frames = family.planners["video"].plan(video.probe(data), options).frames
    slowest = [(frame // KEYFRAME_INTERVAL + 1) * KEYFRAME_INTERVAL - 1 for frame in frames]
    return VideoTimes(
        megabytes=len(data) / 1e6,
        whole=_seconds(partial(_decode_all, data), repeats=1),
        sampled=_seconds(partial(_decode_some, data, frames), repeats=3),
        worst=_seconds(partial(_decode_some, data, slowest), repeats=3),
    )


def _decode_some(data: bytes, frames: Sequence[int]) -> None:
    """Do a media worker's job before resizing: count the frames, and decode the given ones to RGB."""
    video.probe(data)
    assert sum(1 for _ in video.decode(data, frames)) == SAMPLED


def _decode_all(data: bytes) -> None:
    """Decode every frame on one thread, as a media worker would, without converting to RGB."""
    with av.open(io.BytesIO(data), "r") as container:
        container.streams.video[0].codec_context.thread_count = 1
        assert sum(1 for _ in container.decode(video=0)) == RATE * SECONDS


def _seconds(work: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times)


def _long_clip() -> bytes:
    """Build a long clip quickly by repeating one shot's packets. It decodes as a real one does."""
    file, shot = io.BytesIO(), _shot()
    with av.open(file, "w", format="mp4") as output:
        with av.open(io.BytesIO(shot)) as source:
            stream = output.add_stream_from_template(source.streams.video[0])
        for start in range(0, RATE * SECONDS, KEYFRAME_INTERVAL):
            with av.open(io.BytesIO(shot), "r") as source:
                for packet in source.demux():
                    if packet.pts is None or packet.dts is None:  # the end of the stream
                        continue
                    shift = int(Fraction(start, RATE) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)
    return file.getvalue()


def _shot() -> bytes:
    """A slow zoom into a texture, at x264's default preset and 2.5 Mbit/s."""
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate=RATE, options={"g": str(KEYFRAME_INTERVAL)})
        stream.width, stream.height, stream.bit_rate = WIDTH, HEIGHT, 2_500_000
        for number in range(KEYFRAME_INTERVAL):
            left, top = number * 0.16, number * 0.09
            view = texture.resize((WIDTH, HEIGHT), box=(left, top, 320 - left, 180 - top))
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


if __name__ == "__main__":
    print(measure_video())
