"""The pure functions that media workers run, and their messages."""

import msgspec
import numpy as np
from msgspec import Struct

from foveal.families import ImageOptions
from foveal.media import image
from foveal.media.item import MediaError, Size
from foveal_shared.keys import UnitKey, digest
from foveal_shared.messages import Pixels, Unit

LENGTH_BYTES = 8  # each message goes behind its length


class Probed(Struct, frozen=True, tag=True):
    size: Size


class Pieces(Struct, frozen=True, tag=True):
    pixels: tuple[Pixels, ...]


class Refused(Struct, frozen=True, tag=True):
    message: str


class Probe(Struct, frozen=True, tag=True):
    data: bytes

    def run(self) -> Probed:
        return Probed(image.probe(self.data))


class Cut(Struct, frozen=True, tag=True):
    """Decode an image, cut it into the units of its plan, and give each its key."""

    data: bytes
    options: ImageOptions
    unit_rows: tuple[int, ...]
    scope: bytes

    def run(self) -> Pieces:
        arrays = self.options.cut(image.decode(self.data).transpose(2, 0, 1))
        if len(arrays) != len(self.unit_rows):
            raise MediaError("is a damaged image: its pixels do not have the size that its header gives")
        mean, std = self.options.mean, self.options.std
        pieces = []
        for array, rows in zip(arrays, self.unit_rows, strict=True):
            data = np.ascontiguousarray(array).data.cast("B")
            key = UnitKey(digest(self.scope, msgspec.msgpack.encode((array.shape, mean, std)), data))
            pieces.append(Pixels(Unit(key, rows), array.shape, mean, std, data))
        return Pieces(tuple(pieces))


Job = Probe | Cut
Answer = Probed | Pieces | Refused
