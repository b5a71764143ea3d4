"""The fork server of the media workers, and the loop in which a worker answers jobs."""

import contextlib
import logging
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Document, FileData, Header, Page, Raster, Region, Size, open_bytes
from foveal.media.item import MAX_PIXELS, Kind, MediaError
from foveal.media.noise import Sketch
from foveal.media.transforms import Preload
from foveal.media.transforms.mel_windows import MelWindows
from foveal.media.transforms.processor import ModelSource, load_processor
from foveal.media.transforms.spectrum import Spectrum, Waveform, extractor_class
from foveal.media.transforms.tiling import Tiling
from foveal.media.transforms.views import Views
from foveal.media.workers import animation, document, image, pdf, sound, video
from foveal.media.workers.jobs import (
    Answer,
    CheckPlain,
    Decode,
    Job,
    Measure,
    Probe,
    ProbeSoundtrack,
    ReadText,
    Refused,
    Tiles,
    count_answers,
)
from foveal.media.workers.pool import PRELOAD_VARIABLE
from foveal_shared.forks import MemoryFile, Packet, receive, send, serve_forks
from foveal_shared.keys import UnitKey, digest
from foveal_shared.messages import Pixels, Unit

_PROBES: dict[Kind, Callable[[FileData], Header]] = {
    "image": document.probe_image,
    "document": document.probe,
    "audio": sound.probe,
}


def main() -> NoReturn:
    torch.set_num_threads(1)
    preload = msgspec.json.decode(os.environ[PRELOAD_VARIABLE], type=tuple[Preload, ModelSource] | None)
    with contextlib.suppress(Exception):  # the frontend meets the same error, and can report it
        match preload:
            case "feature_extractor", _:
                extractor_class()
            case "processor", source:
                load_processor(source)
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", module="PIL")  # about a caller's file, and not for the log
    for library in ("pypdfium2", "tifffile"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    serve_forks(object, _work)


def _work(link: socket.socket, _: object) -> NoReturn:
    with contextlib.suppress(OSError):  # if memory runs out, Linux kills a media worker before the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        _answer(link, receive(link))


def _answer(link: socket.socket, packet: Packet) -> None:
    file = MemoryFile(packet.descriptors[0]) if packet.descriptors else None
    try:
        job = packet.decode(Job)
        # Stop at the last answer: an error raised after it would be read as the next job's answer.
        for answer in islice(run(job, b"" if file is None else file.path), count_answers(job)):
            send(link, answer)
    except MediaError as error:
        send(link, Refused(str(error)))


def run(job: Job, data: FileData) -> Iterator[Answer]:
    """Carry out a job on a file. Raises `MediaError`."""
    match job:
        case Probe():
            yield _probe(job, data)
        case ProbeSoundtrack():
            yield sound.probe_soundtrack(data, job.until)
        case CheckPlain():
            yield image.is_plain(data)
        case ReadText():
            yield from document.read_texts(job, data)
        case Measure():
            yield job.question.answer()
        case Decode(transform=MelWindows() | Spectrum() | Waveform() as transform):
            yield _transform(job, sound.decode(data, transform.rate, transform.samples, job.start))
        case Decode(raster=Raster() as raster):
            with open_bytes(data) as file:
                yield _transform(job, image.decode(replace(raster, pixels=file.read())).transpose(2, 0, 1))
        case Decode(page=Page(index=index, size=Size() as size)):
            yield _transform(job, pdf.render(data, index, size).transpose(2, 0, 1))
        case Decode(frames=None, page=page):
            yield _transform(job, image.decode(data, page.index if page else 0).transpose(2, 0, 1))
        case Decode(frames=tuple(frames)):
            for frame in clip_reader(data).decode(data, frames):
                yield _transform(job, frame.transpose(2, 0, 1))


def clip_reader(data: FileData) -> ModuleType:
    try:
        header = image.probe(data)
    except image.NotAnImage:
        return video
    if isinstance(header, Document):
        raise MediaError(f"has {len(header.pages)} pages; send it as an image or a file")
    return animation


def _probe(job: Probe, data: FileData) -> Header:
    if job.kind != "video":
        return _PROBES[job.kind](data)
    reader = clip_reader(data)
    clip: Header = reader.probe(data)
    if not job.with_frame_size:
        return clip
    (first,) = reader.decode(data, [0])
    return replace(clip, size=Size(*first.shape[:2]))


def _transform(job: Decode, decoded: NDArray[Any]) -> Tiles | Sketch:
    if job.only_sketch:
        tiled = job.transform if isinstance(job.transform, Tiling | Views) else None
        regions = tiled.regions(Size(*decoded.shape[1:])) if tiled else (Region(),)
        _check_count(job, len(regions))
        return Sketch.of(decoded, regions)
    arrays = job.transform.apply(decoded)
    _check_count(job, len(arrays))
    mean, std, form = job.transform.mean, job.transform.std, job.transform.form
    tiles = []
    for array, rows in zip(arrays, job.tile_rows, strict=True):
        data = np.ascontiguousarray(array).data.cast("B")
        key = UnitKey(digest(job.tenant, msgspec.msgpack.encode((array.shape, mean, std, form)), data))
        tiles.append(Pixels(Unit(key, rows), array.shape, mean, std, data, form))
    return tuple(tiles)


def _check_count(job: Decode, tiles: int) -> None:
    if tiles != len(job.tile_rows):
        raise MediaError("is damaged: its pixels do not have the size that its header gives")


if __name__ == "__main__":
    main()
