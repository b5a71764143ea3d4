"""Carry out a job. These pure functions load the native decoders, so only the media workers import them."""

from collections.abc import Callable, Iterator
from types import ModuleType

import msgspec
import numpy as np
from numpy.typing import NDArray

from foveal.media import animation, image, video
from foveal.media.item import MediaError
from foveal.media.jobs import Cut, Job, Pieces, Probe, Probed
from foveal_shared.keys import UnitKey, digest
from foveal_shared.messages import Pixels, Unit


def run(job: Job, progress: Callable[[], None] = lambda: None) -> Probed | Pieces:
    """Raises `MediaError`. `progress` is called between the frames of a clip."""
    if isinstance(job, Probe):
        return Probed((image if job.modality == "image" else clip_reader(job.data)).probe(job.data))
    pictures: list[tuple[Pixels, ...]] = []
    for picture in _decode(job):
        if pictures:
            progress()
        pictures.append(_cut(job, picture))
    return Pieces(tuple(pictures))


def clip_reader(data: bytes) -> ModuleType:
    try:
        image.probe(data)
    except image.NotAnImage:
        return video
    return animation


def _decode(job: Cut) -> Iterator[NDArray[np.uint8]]:
    if job.frames is None:
        yield image.decode(job.data)
    else:
        assert isinstance(job.data, bytes)
        yield from clip_reader(job.data).decode(job.data, job.frames)


def _cut(job: Cut, picture: NDArray[np.uint8]) -> tuple[Pixels, ...]:
    arrays = job.cutter.cut(picture.transpose(2, 0, 1))
    if len(arrays) != len(job.unit_rows):
        raise MediaError("is damaged: its pixels do not have the size that its header gives")
    mean, std = job.cutter.mean, job.cutter.std
    pieces = []
    for array, rows in zip(arrays, job.unit_rows, strict=True):
        data = np.ascontiguousarray(array).data.cast("B")
        key = UnitKey(digest(job.scope, msgspec.msgpack.encode((array.shape, mean, std)), data))
        pieces.append(Pixels(Unit(key, rows), array.shape, mean, std, data))
    return tuple(pieces)
