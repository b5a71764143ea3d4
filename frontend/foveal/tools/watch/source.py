"""Take frames from a camera, a stream or a file, at a steady rate."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Generator, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from foveal.errors import ChatError, quoted
from foveal.media.item import MediaError
from foveal.media.workers import video
from foveal.media.workers.screen import Screen
from foveal.tools.bench.terminal import without_login

_SILENCE_SECONDS = 15
_ROUNDING = 1e-6


class Frame(NamedTuple):
    seconds: float  # since the first
    time: str  # in a recording, or on the clock
    pixels: NDArray[np.uint8]


def frames_of(source: str, fps: float) -> Generator[Frame, None, None]:
    """Yield frames at `fps`. For a slow reader a recording waits, and a live source skips to its newest."""
    path = f"/dev/video{source}" if source.isdecimal() and not os.path.isfile(source) else source
    name = quoted(without_login(path), 300)
    try:
        if "://" in path:
            options = {"rtsp_transport": "tcp", "tls_verify": "1"}
            yield from _of_stream(av.open(path, timeout=_SILENCE_SECONDS, options=options), fps)
        elif path.startswith("/dev/video"):
            yield from _of_stream(av.open(path, format="v4l2"), fps)
        else:
            yield from _of_file(Path(os.path.expanduser(path)), fps)
    except av.ExitError as error:
        raise ChatError(f"{name} sent nothing for {_SILENCE_SECONDS} s") from error
    except (OSError, av.FFmpegError) as error:
        raise ChatError(f"cannot read {name}: {error.strerror}") from error
    except MediaError as error:
        raise ChatError(f"{name} {error}") from error


def _of_file(path: Path, fps: float) -> Iterator[Frame]:
    """Read it as the server reads a clip, which decodes only what the chosen frames need."""
    path.open("rb").close()  # says why, if it cannot be read
    clip = video.probe(path)
    rate = clip.rate or fps
    numbers = (int(tick * max(rate / fps, 1) + _ROUNDING) for tick in itertools.count())
    chosen = list(itertools.takewhile(lambda number: number < clip.frames, numbers))
    for tick, pixels in enumerate(video.decode(path, chosen)):
        yield _recorded(tick / min(fps, rate), pixels)


def _of_stream(container: InputContainer, fps: float) -> Iterator[Frame]:
    if not container.streams.video:
        container.close()
        raise MediaError("has no video stream")
    screen, decoded = Screen(container.streams.video[0], b""), _decoded(container)
    if container.duration is None:
        for seconds, frame in _newest(decoded, fps):
            yield Frame(seconds, time.strftime("%H:%M:%S"), screen.show(frame))
        return
    start, tick = (container.start_time or 0) / av.time_base, 0
    for frame in decoded:
        if (reached := int(((frame.time or 0) - start) * fps + _ROUNDING)) >= tick:
            yield _recorded(reached / fps, screen.show(frame))
            tick = reached + 1


def _recorded(seconds: float, pixels: NDArray[np.uint8]) -> Frame:
    return Frame(seconds, str(timedelta(seconds=int(seconds + _ROUNDING))), pixels)


def _decoded(container: InputContainer) -> Iterator[av.VideoFrame]:
    with container:
        for packet in container.demux(container.streams.video[0]):
            with contextlib.suppress(av.InvalidDataError):  # players go on past a damaged packet
                yield from packet.decode()


def _newest(frames: Iterator[av.VideoFrame], fps: float) -> Iterator[tuple[float, av.VideoFrame]]:
    """Decode on a thread, so that a slow model never makes the picture fall behind."""
    changed, waiting, ending = threading.Condition(), list[av.VideoFrame](), list[Exception | None]()

    def read() -> None:
        try:
            for frame in frames:
                with changed:
                    waiting[:] = [frame]
                    changed.notify()
            ending.append(None)
        except Exception as error:
            ending.append(error)
        with changed:
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    began = None
    while True:
        with changed:
            changed.wait_for(lambda: waiting or ending)
            if not waiting:
                break
            frame = waiting.pop()
        began = began or time.monotonic()
        tick = int((time.monotonic() - began) * fps)
        yield tick / fps, frame
        with changed:
            changed.wait_for(lambda: ending, began + (tick + 1) / fps - time.monotonic())
    if error := ending[0]:
        raise error
