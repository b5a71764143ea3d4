"""Read an animated GIF, PNG, WebP or AVIF as a clip, through Pillow. This runs in the media workers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from foveal.media.content import Clip, FileData
from foveal.media.display import read_orientation
from foveal.media.workers.image import opened, shown
from foveal.media.workers.video import Timeline

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the other formats' further pictures are pages or previews


def probe(data: FileData) -> Clip:
    """Count the frames. A still image is a clip of one frame."""
    with opened(data) as image:
        return _timeline(image).clip


def decode(data: FileData, frames: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    with opened(data) as image:
        timeline = _timeline(image)
    with opened(data) as image:
        for frame in frames:
            if image.format in _ANIMATED:
                image.seek(timeline.shown_at(frame))
            image.load()
            yield shown(image, read_orientation(image))


def _timeline(image: Image.Image) -> Timeline:
    """Decode every frame, since only then does Pillow tell how long it is shown."""
    durations = []
    for frame in ImageSequence.Iterator(image) if image.format in _ANIMATED else [image]:
        frame.load()
        milliseconds = frame.info.get("duration") or 0
        durations.append(milliseconds if milliseconds > 10 else 100)  # as browsers play them
    return Timeline([time / 1000 for time in accumulate(durations[:-1], initial=0)], durations[-1] / 1000)
