"""Media once it has been read: the bytes, their hash, and what their structure says."""

import math
from typing import NamedTuple

import msgspec
from msgspec import Struct

from foveal_shared.keys import digest

_FRAME_BYTES = 256  # the objects around one frame of a list


class Size(Struct, frozen=True, tag=True):
    """Of an image as it is shown, after its orientation tag."""

    height: int
    width: int


class Clip(Struct, frozen=True, tag=True, kw_only=True):
    """Frames at a steady rate. A list of frames has no rate unless its caller gave one."""

    frames: int
    rate: float | None = None
    sampled: bool = False  # the caller has chosen these frames already
    # Where they were chosen from a longer clip: each one's number in it, and its seconds and frames.
    positions: tuple[int, ...] | None = None
    duration: float | None = None
    total: int | None = None
    size: Size | None = None  # of the first frame, for a planner that asks


class Sound(Struct, frozen=True, tag=True):
    seconds: float

    def samples_at(self, rate: int) -> int:
        return math.ceil(round(self.seconds * rate, 3))


class Raster(Struct, frozen=True):
    """A copy of an in-memory image: opaque 8-bit pixels, still to be turned and colour-managed."""

    mode: str
    width: int
    height: int
    pixels: bytes
    profile: bytes = b""
    orientation: int = 1


class MediaFile(Struct, frozen=True):
    """One file or one raster, hashed."""

    key: bytes
    data: bytes | Raster

    @property
    def nbytes(self) -> int:
        return len(bytes_of(self.data))


class FrameList(Struct, frozen=True):
    """A clip that came as images."""

    frames: tuple[MediaFile, ...]
    clip: Clip

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes + _FRAME_BYTES for frame in self.frames)


Content = MediaFile | FrameList


class UuidEntry(NamedTuple):
    """What a uuid names."""

    address: bytes | None  # the hash of the URL or path that it came from; a URL may hold a secret
    content: Content
    status: bytes | None = None  # the hash of its file's status when it was read


def bytes_of(data: bytes | Raster) -> bytes:
    return data.pixels if isinstance(data, Raster) else data


def hashed(data: bytes | Raster, kept: Content | None = None) -> MediaFile:
    """The one place where media is hashed. What equals a `kept` copy is not."""
    if isinstance(kept, MediaFile) and kept.data == data:
        return kept
    if isinstance(data, bytes):
        return MediaFile(digest(data), data)
    form = msgspec.msgpack.encode(msgspec.structs.replace(data, pixels=b""))
    return MediaFile(digest(form, data.pixels), data)
