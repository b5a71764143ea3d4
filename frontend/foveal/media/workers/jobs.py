"""The messages to and from the media workers. Each goes behind its length; a length of 0 reports progress.

A job's media follows it as a message of its own. Encoding a film into the job would copy it, and hold up
the frontend for seconds. Each unit's pixels follow an answer in the same way.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import Raster, bytes_of
from foveal.media.item import Facts, Modality
from foveal.media.transforms import AnyTransform
from foveal.media.transforms.processor import Measured, Question
from foveal_shared.messages import Pixels


class Probe(Struct, frozen=True, tag=True):
    """Read what a plan needs from a file's structure."""

    data: bytes
    modality: Modality
    with_frame_size: bool = False  # that takes the first frame, since only frames say how they are turned


class Examine(Struct, frozen=True, tag=True):
    """Find out whether another engine may be given an image's file as it is."""

    data: bytes


class Measure(Struct, frozen=True, tag=True):
    """Ask a model's own processor what a picture of some size costs."""

    question: Question
    data: bytes = b""


class Cut(Struct, frozen=True, tag=True):
    """Decode a sound, an image or a video's frames, and cut each into pieces with keys and these rows."""

    data: bytes | Raster
    transform: AnyTransform
    unit_rows: tuple[int, ...]
    tenant: bytes  # every key covers it
    frames: tuple[int, ...] | None = None  # of a video


class Probed(Struct, frozen=True, tag=True):
    facts: Facts


class Examined(Struct, frozen=True, tag=True):
    is_plain: bool


class Pieces(Struct, frozen=True, tag=True):
    pictures: tuple[tuple[Pixels, ...], ...]


class Refused(Struct, frozen=True, tag=True):
    message: str


Job = Probe | Examine | Measure | Cut
Answer = Probed | Examined | Measured | Pieces | Refused


def media_of(job: Job) -> bytes:
    return bytes_of(job.data)


def with_media(job: Job, media: bytes) -> Job:
    return replace(job, data=replace(job.data, pixels=media) if isinstance(job.data, Raster) else media)


def pixels_of(answer: Answer) -> list[memoryview]:
    pictures = answer.pictures if isinstance(answer, Pieces) else ()
    return [piece.data for pieces in pictures for piece in pieces]


def with_pixels(answer: Answer, pixels: Iterator[bytes]) -> Answer:
    if not isinstance(answer, Pieces):
        return answer
    return Pieces(
        tuple(
            tuple(replace(piece, data=memoryview(next(pixels))) for piece in pieces)
            for pieces in answer.pictures
        )
    )
