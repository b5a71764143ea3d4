"""The tiles or files that are sent to remote workers. Each request must carry them, so they are cached."""

from msgspec.structs import replace

from foveal.media.content import Picture
from foveal.media.item import blamed_on
from foveal.media.transforms.png import Png
from foveal.media.units import Item
from foveal.media.workers.jobs import Tiles
from foveal.models.families.tensors import ItemTiles
from foveal.runtime.admission import MIB
from foveal.runtime.lru import Lru
from foveal_shared.keys import digest

_TILE_BYTES = 1024  # of the Python objects around one


class Pictures:
    def __init__(self, cache_mb: float) -> None:
        self.cache: Lru[bytes, Tiles] = Lru(
            cache_mb * MIB, lambda tiles: sum(len(tile.data) + _TILE_BYTES for tile in tiles)
        )

    async def tiles(self, item: Item) -> ItemTiles:
        known = [self.cache.get(picture.key) or () for picture in item.pictures]
        made = await item.decode([index for index, tiles in enumerate(known) if not tiles])
        for index, tiles in made.items():
            known[index] = tiles
            self.cache.put(item.pictures[index].key, tiles)
        return ItemTiles(item.plan, [known[index][tile] for index, tile in item.places()])

    async def file(self, image: Item) -> bytes:
        """The image's file, if a remote worker would see in it what a viewer shows. Else a PNG of that."""
        file, page = image.pictures[0].file, image.part.page
        with blamed_on(image.part.param):
            if page is None and await image.processor.is_plain(file, image.tenant):
                return bytes(file.view())
        picture = Picture(digest(b"png", image.tenant, file.key, repr(page).encode()), file, page=page)
        plan = replace(image.plan, transform=Png(), unit_rows=(0,))
        (png,) = (await self.tiles(replace(image, pictures=(picture,), plan=plan))).tiles
        return bytes(png.data)
