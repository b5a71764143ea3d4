"""Read an animated GIF, PNG, WebP or AVIF as a clip, through Pillow. This runs in the media workers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from foveal.media.content import Clip, FileData
from foveal.media.display import read_orientation
from foveal.media.workers import image as still
from foveal.media.workers.image import ANIMATED, opened, shown
from foveal.media.workers.video import Timeline


def probe(data: FileData) -> Clip:
    """Count the frames. A still image is a clip of one frame."""
    with opened(data) as image:
        return _timeline(image).clip


def decode(data: FileData, frames: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    with opened(data) as image:
        timeline = _timeline(image)
    if timeline.clip.frames == 1:
        yield from (still.decode(data) for _ in frames)
        return
    with opened(data) as image:
        space = still.colour_space(image, data)
        for frame in frames:
            image.seek(timeline.shown_at(frame))
            image.load()
            yield shown(image, read_orientation(image), space)


def _timeline(image: Image.Image) -> Timeline:
    """Decode every frame, since only then does Pillow tell how long it is shown."""
    if image.format not in ANIMATED:
        return Timeline([0], 0.1)
    durations = []
    for frame in ImageSequence.Iterator(image):
        frame.load()
        milliseconds = frame.info.get("duration") or 0
        durations.append(milliseconds if milliseconds > 10 else 100)  # as browsers play them
    return Timeline([time / 1000 for time in accumulate(durations[:-1], initial=0)], durations[-1] / 1000)
