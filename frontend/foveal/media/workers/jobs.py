"""The messages to and from the media workers. A job's file goes beside it, as a descriptor."""

from msgspec import Struct

from foveal.media.content import Header, Page, Raster
from foveal.media.item import Kind
from foveal.media.noise import Sketch
from foveal.media.transforms import AnyTransform
from foveal.media.transforms.processor import Measured, Question
from foveal_shared.messages import Pixels


class Probe(Struct, frozen=True, tag=True):
    """Read the file's `Header`."""

    kind: Kind
    with_frame_size: bool = False  # this decodes the first frame, since only frames state their rotation


class ProbeSoundtrack(Struct, frozen=True, tag=True):
    """Measure a video file's `Sound`, which lasts 0 seconds if it has none."""

    until: float  # counting stops after so many seconds


class CheckPlain(Struct, frozen=True, tag=True):
    """Say whether a remote worker that is sent this image's file would see what a viewer shows."""


class Measure(Struct, frozen=True, tag=True):
    """Ask a model's own processor what a picture of some size costs. It has no file."""

    question: Question


class Decode(Struct, frozen=True, tag=True):
    """Decode a sound, an image or a video's frames, and transform each. Each gets an answer: its `Tiles`."""

    transform: AnyTransform
    tile_rows: tuple[int, ...]
    tenant: bytes  # it goes into every key
    frames: tuple[int, ...] | None = None  # of a video file
    raster: Raster | None = None  # if the file holds raw pixels
    page: Page | None = None
    start: float = 0  # of a sound, in seconds
    only_sketch: bool = False  # if so, each answer is a `Sketch`


class ReadText(Struct, frozen=True, tag=True):
    """Read the text layers of a PDF's pages, each as an answer, or else a text file."""

    pages: tuple[int, ...] | None
    most_characters: int


class Refused(Struct, frozen=True, tag=True):
    message: str


Tiles = tuple[Pixels, ...]  # what a transform makes of one picture
Job = Probe | ProbeSoundtrack | CheckPlain | Measure | Decode | ReadText
Answer = Header | bool | str | Measured | Tiles | Sketch | Refused


def count_answers(job: Job) -> int:
    if isinstance(job, Decode) and job.frames:
        return len(job.frames)
    return len(job.pages) if isinstance(job, ReadText) and job.pages else 1
