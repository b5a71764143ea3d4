"""The engine's side of the `Missing` exchange: who holds a unit's pixels, and who has asked for them."""

from collections.abc import Iterable, Iterator
from weakref import WeakValueDictionary

from foveal_engine.scheduler.cache.encoder import EncoderCache, Rows
from foveal_engine.scheduler.request import Request
from foveal_shared.messages import Pixels, Unit


class PixelExchange:
    """Pixels belong to the requests that have yet to consume them, and go when the last one lets go.

    So do rows from the store, which take the place of their unit's pixels.
    """

    def __init__(self, entries: EncoderCache) -> None:
        self.asked = 0
        self._entries = entries
        self._held: WeakValueDictionary[Unit, Pixels | Rows] = WeakValueDictionary()
        self._on_their_way: set[Unit] = set()

    @property
    def held(self) -> int:
        return len(self._held)

    def receive(self, request: Request, sent: Iterable[Pixels]) -> None:
        self.cancel(request)
        for pixels in sent:
            request.inputs[pixels.unit] = self._held.setdefault(pixels.unit, pixels)

    def receive_rows(self, request: Request, fetched: Iterable[Rows]) -> None:
        for rows in fetched:
            request.inputs[rows.unit] = self._held[rows.unit] = rows

    def unencoded(self, request: Request, units: Iterable[Unit]) -> Iterator[Unit]:
        """The units whose rows are neither in the cache, nor on their way there, nor held."""
        for unit in units:
            if isinstance(held := self._held.get(unit), Rows):
                request.inputs[unit] = held
            if unit not in self._entries and not isinstance(request.inputs.get(unit), Rows):
                yield unit

    def cancel(self, request: Request) -> None:
        """Stop counting on the request's answer. Others that wait for those units then ask for themselves."""
        self._on_their_way.difference_update(request.asked)
        request.asked = []

    def absent(self, request: Request, units: Iterable[Unit]) -> list[Unit]:
        """The units that cannot be had from the cache or from pixels, sharing what other requests hold."""
        lacking = []
        for unit in units:
            self._entries.touch(unit)
            if unit in request.inputs:
                continue
            if (held := self._held.get(unit)) is not None:
                request.inputs[unit] = held
            elif unit not in self._entries:
                lacking.append(unit)
        return lacking

    def ask(self, request: Request, units: Iterable[Unit]) -> list[Unit]:
        """Make the request the supplier of those units that nobody has asked for, and return them."""
        request.asked = [unit for unit in units if unit not in self._on_their_way]
        self._on_their_way.update(request.asked)
        self.asked += len(request.asked)
        return request.asked
