"""The pixels or files that workers are sent. A worker needs them with every request, so they are kept."""

from msgspec.structs import replace

from foveal.media.content import bytes_of
from foveal.media.item import Item, Picture
from foveal.media.processor import MediaProcessor
from foveal.media.transforms.png import Png
from foveal.models.families.tensors import ItemTiles
from foveal.runtime.admission import MIB
from foveal.runtime.lru import Lru
from foveal_shared.keys import digest
from foveal_shared.messages import Pixels

_PIECE_BYTES = 1024  # the objects around one


Kept = Lru[bytes, tuple[Pixels, ...]]


def make_kept(cache_mb: float) -> Kept:
    return Lru(cache_mb * MIB, _size)


class Pictures:
    def __init__(self, library: MediaProcessor, kept: Kept) -> None:
        self._library, self._pieces = library, kept

    async def cut(self, item: Item) -> ItemTiles:
        known = [self._pieces.get(picture.key) or () for picture in item.pictures]
        made = await self._library.cut(item, [place for place, pieces in enumerate(known) if not pieces])
        for place, pieces in made.items():
            known[place] = pieces
            self._pieces.put(item.pictures[place].key, pieces)
        return ItemTiles(item.plan, [piece for pieces in known for piece in pieces])

    async def file(self, image: Item) -> bytes:
        """As it came, if the worker would see in it what a viewer shows. Otherwise a PNG of that."""
        stored = image.pictures[0].stored
        if await self._library.is_plain(image):
            return bytes_of(stored.data)
        picture = Picture(digest(b"png", image.tenant, stored.key), stored)
        plan = replace(image.plan, transform=Png(), unit_rows=(0,))
        (piece,) = (await self.cut(replace(image, pictures=(picture,), plan=plan))).tiles
        return bytes(piece.data)


def _size(pieces: tuple[Pixels, ...]) -> int:
    return sum(len(piece.data) + _PIECE_BYTES for piece in pieces)
