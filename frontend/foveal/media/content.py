"""Media that has been read: its bytes, their hash, and what its header says."""

import io
import math
from pathlib import Path
from typing import BinaryIO, ClassVar, Literal, NamedTuple
from weakref import WeakSet

import msgspec
from msgspec import Struct

from foveal_shared.forks import MemoryFile
from foveal_shared.keys import digest

_FRAME_BYTES = 256  # of the Python objects around one frame of a list
# Each memory file takes a descriptor, so only this many are kept. Large files gain most, and may take more.
_MOST_SHARED, _MOST_SHARED_IF_LARGE, _LARGE_BYTES = 32, 128, 2**24
_shared: WeakSet[MemoryFile] = WeakSet()


class Size(Struct, frozen=True, tag=True):
    """An image's size as it is displayed, after its orientation tag is applied."""

    height: int
    width: int


class Region(NamedTuple):
    """A part of a picture, in fractions of its sides."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1

    def part(self, top: int, left: int, size: Size, of: Size) -> "Region":
        """Where a crop lies, if this region is shown at the size `of`."""
        across, down = (self.right - self.left) / of.width, (self.bottom - self.top) / of.height
        x, y = self.left + left * across, self.top + top * down
        return Region(x, y, x + size.width * across, y + size.height * down)

    def clipped(self) -> "Region":
        return Region(*(min(max(edge, 0), 1) for edge in self))


class Clip(Struct, frozen=True, tag=True, kw_only=True):
    """A video, seen as frames at a steady rate. A list of frames has no rate unless its caller gave one."""

    frames: int
    rate: float | None = None
    sampled: bool = False  # the caller has chosen these frames already
    # If they were chosen from a longer clip: each frame's number there, and that clip's seconds and frames.
    positions: tuple[int, ...] | None = None
    duration: float | None = None
    total: int | None = None
    size: Size | None = None  # of the first frame, if the planner needs it
    has_sound: bool = False
    # If it is a range of a longer clip: the number there of its first frame, and that clip's seconds.
    first: int = 0
    whole_seconds: float | None = None


class Sound(Struct, frozen=True, tag=True):
    seconds: float
    start: float = 0  # where in its file it begins

    def samples_at(self, rate: int) -> int:
        return math.ceil(round(self.seconds * rate, 3))


class Animation(Struct, frozen=True, tag=True):
    """A file of several frames that was sent as an image."""

    warning: ClassVar[str] = "has several frames, and the model sees one; to show it all, send it as a video"

    size: Size


class Document(Struct, frozen=True, tag=True):
    """A PDF, a file of scanned pages, or a plain text, which has no pages."""

    format: Literal["pdf", "image", "text"]
    pages: tuple[tuple[float, float] | None, ...]  # height and width, in a PDF's points; None if damaged
    warning: str | None = None  # it follows the part's name

    @property
    def has_text(self) -> bool:
        """Whether its format can hold any."""
        return self.format != "image"


class Page(Struct, frozen=True):
    index: int
    size: Size | None = None  # what a PDF's page is drawn at
    has_dpi: bool = False  # if not, it is drawn at whatever size its plan begins with


Header = Size | Clip | Sound | Animation | Document  # a planner is given one of the first three


class Raster(Struct, frozen=True):
    """A copy of a Python caller's image: opaque 8-bit pixels, before rotation and colour management."""

    mode: str
    width: int
    height: int
    pixels: bytes
    profile: bytes = b""
    orientation: int = 1


class MediaFile(Struct):
    """One file's bytes with their hash. If `raster` is given, they are the pixels that it describes."""

    key: bytes
    data: bytes | MemoryFile
    raster: Raster | None = None  # without its pixels

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def view(self) -> bytes | memoryview:
        data = self.data
        return data if isinstance(data, bytes) else data.view()

    def share(self) -> MemoryFile:
        """Return the bytes in a memory file, which media workers read in place. The first call copies them.

        The memory file then replaces the bytes, so they are held once, as the request's reservation assumes.
        """
        if isinstance(data := self.data, MemoryFile):
            return data
        file = MemoryFile.of(data)
        if data and len(_shared) < (_MOST_SHARED if len(data) < _LARGE_BYTES else _MOST_SHARED_IF_LARGE):
            _shared.add(file)
            self.data = file
        return file


class FrameList(Struct, frozen=True):
    """A clip that came as a list of images."""

    frames: tuple[MediaFile, ...]
    clip: Clip

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes + _FRAME_BYTES for frame in self.frames)


Content = MediaFile | FrameList


class Picture(Struct, frozen=True):
    """An image, a frame or a sound. Its key covers its content, its transform and the tenant."""

    key: bytes
    file: MediaFile
    frame: int | None = None  # its number, if `file` is a video
    page: Page | None = None
    start: float = 0  # of a sound, in seconds
    listed: int | None = None  # its number in a list of frames, for errors


class UuidEntry(NamedTuple):
    """The content that a uuid stands for, and where it came from."""

    address: bytes | None  # the hash of its URL or path; a URL may hold a secret
    content: Content
    status: bytes | None = None  # the hash of its file's status when it was read


def hashed(data: bytes | Raster, kept: Content | None = None) -> MediaFile:
    """Hash media, which happens nowhere else. Data that equals `kept` is not hashed again."""
    raster = None
    if isinstance(data, Raster):
        raster = msgspec.structs.replace(data, pixels=b"")
        data = data.pixels
    # Unlike ==, startswith compares bytes with a memoryview at the speed of memcmp.
    if (
        isinstance(kept, MediaFile)
        and (kept.raster, kept.nbytes) == (raster, len(data))
        and data.startswith(kept.view())
    ):
        return kept
    return MediaFile(digest(msgspec.msgpack.encode(raster), data) if raster else digest(data), data, raster)


FileData = bytes | Path  # what a decoder reads


def open_bytes(data: FileData) -> BinaryIO:
    return io.BytesIO(data) if isinstance(data, bytes) else data.open("rb")
