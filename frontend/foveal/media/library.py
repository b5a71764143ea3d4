"""Identify and plan items, and make their units on demand. A repeat costs one hash.

Only what no engine can outdate is remembered: an item key's plan and its units' keys. Whether a unit
is cached is the engine's knowledge alone.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from foveal.errors import RequestError
from foveal.families import ImageOptions
from foveal.families.base import Family
from foveal.media.item import Item, MediaError, MediaPart, Plan
from foveal.media.jobs import Answer, Cut, Pieces, Probe, Probed
from foveal.media.sources import read_url
from foveal.media.workers import MediaWorkers
from foveal.tasks import SharedWork
from foveal_shared.keys import ItemKey, digest
from foveal_shared.messages import Pixels, Unit

_MEMO_BYTES = 32 * 2**20
_INLINE_CHARACTERS = 2**16  # a longer URL is read and hashed off the event loop


class _Known(Struct, frozen=True):
    plan: Plan
    units: tuple[Unit, ...] = ()  # empty until the item is first cut

    def bytes(self) -> int:
        """An estimate. Items of one layout share their plan, so it is not counted."""
        return 400 + 150 * len(self.plan.unit_rows)


class MediaLibrary:
    def __init__(self, model: str, family: Family[ImageOptions] | None, workers: MediaWorkers) -> None:
        self._model = model.encode(errors="surrogateescape")
        self._known_family = family
        self._workers = workers
        self._memo: LRUCache[ItemKey, _Known] = LRUCache(_MEMO_BYTES, _Known.bytes)
        self._jobs: SharedWork[Answer] = SharedWork()

    @property
    def _family(self) -> Family[ImageOptions]:
        assert self._known_family is not None, "the pipeline refuses media for a text model"
        return self._known_family

    async def identify(self, part: MediaPart, tenant: bytes) -> Item:
        scope = digest(self._model, tenant)
        with _blamed_on(part.param):
            if len(part.url) > _INLINE_CHARACTERS:
                data, key = await asyncio.to_thread(self._read, part.url, scope)
            else:
                data, key = self._read(part.url, scope)
            if (known := self._memo.get(key)) is None:
                probed = await self._jobs.run((Probe, key), lambda: self._workers.run(Probe(data)))
                assert isinstance(probed, Probed)
                known = self._memo.setdefault(
                    key, _Known(self._family.plan(probed.size, self._family.options))
                )
        return Item(part.modality, part.param, key, scope, data, known.plan)

    async def units(self, item: Item) -> tuple[tuple[Unit, ...], tuple[Pixels, ...]]:
        """The item's units, with their pixels only if those had to be made to learn the keys."""
        if (known := self._memo.get(item.key)) and known.units:
            return known.units, ()
        pixels = await self.pixels(item)
        units = tuple(piece.unit for piece in pixels)
        self._memo[item.key] = _Known(item.plan, units)
        return units, pixels

    async def pixels(self, item: Item) -> tuple[Pixels, ...]:
        job = Cut(item.data, self._family.options, item.plan.unit_rows, item.scope)
        with _blamed_on(item.param):
            pieces = await self._jobs.run((Cut, item.key), lambda: self._workers.run(job))
        assert isinstance(pieces, Pieces)
        return pieces.pixels

    def _read(self, url: str, scope: bytes) -> tuple[bytes, ItemKey]:
        data = read_url(url)
        return data, ItemKey(digest(scope, msgspec.msgpack.encode(self._family.options), data))


@contextmanager
def _blamed_on(param: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise RequestError(f"{param} {error}", param) from error
