"""Carry out a job. These pure functions load the native decoders, so only the media workers import them."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from foveal.media.content import Size
from foveal.media.item import Facts, MediaError
from foveal.media.transforms.processor import Measured
from foveal.media.transforms.spectrum import Spectrum, Waveform
from foveal.media.workers import animation, image, sound, video
from foveal.media.workers.jobs import Cut, Examine, Examined, Job, Measure, Pieces, Probe, Probed
from foveal_shared.keys import UnitKey, digest
from foveal_shared.messages import Pixels, Unit


def run(job: Job, progress: Callable[[], None] = lambda: None) -> Probed | Examined | Measured | Pieces:
    """Raises `MediaError`. `progress` is called between the frames of a clip."""
    if isinstance(job, Probe):
        return Probed(_probe(job))
    if isinstance(job, Examine):
        return Examined(image.is_plain(job.data))
    if isinstance(job, Measure):
        return job.question.answer()
    pictures: list[tuple[Pixels, ...]] = []
    for decoded in _decode(job):
        if pictures:
            progress()
        pictures.append(_cut(job, decoded))
    return Pieces(tuple(pictures))


def clip_reader(data: bytes) -> ModuleType:
    try:
        image.probe(data)
    except image.NotAnImage:
        return video
    return animation


def _probe(job: Probe) -> Facts:
    if job.modality != "video":
        return image.probe(job.data) if job.modality == "image" else sound.probe(job.data)
    reader = clip_reader(job.data)
    clip: Facts = reader.probe(job.data)
    if not job.with_frame_size:
        return clip
    (first,) = reader.decode(job.data, [0])
    return msgspec.structs.replace(clip, size=Size(*first.shape[:2]))


def _decode(job: Cut) -> Iterator[NDArray[Any]]:
    if isinstance(job.transform, Spectrum | Waveform):
        assert isinstance(job.data, bytes)
        yield sound.decode(job.data, job.transform.rate, job.transform.samples)
    elif job.frames is None:
        yield image.decode(job.data).transpose(2, 0, 1)
    else:
        assert isinstance(job.data, bytes)
        for frame in clip_reader(job.data).decode(job.data, job.frames):
            yield frame.transpose(2, 0, 1)


def _cut(job: Cut, decoded: NDArray[Any]) -> tuple[Pixels, ...]:
    arrays = job.transform.apply(decoded)
    if len(arrays) != len(job.unit_rows):
        raise MediaError("is damaged: its pixels do not have the size that its header gives")
    mean, std, form = job.transform.mean, job.transform.std, job.transform.form
    pieces = []
    for array, rows in zip(arrays, job.unit_rows, strict=True):
        data = np.ascontiguousarray(array).data.cast("B")
        key = UnitKey(digest(job.tenant, msgspec.msgpack.encode((array.shape, mean, std, form)), data))
        pieces.append(Pixels(Unit(key, rows), array.shape, mean, std, data, form))
    return tuple(pieces)
