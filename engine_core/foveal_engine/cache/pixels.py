"""The engine's side of the `Missing` exchange: who holds a unit's pixels, and who has asked for them."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from foveal_engine.cache.encoder import EncoderCache
from foveal_engine.request import Request
from foveal_shared.messages import Pixels, Unit


class PixelExchange:
    """Pixels belong to the requests that have yet to consume them, and go when the last one lets go."""

    def __init__(self, entries: EncoderCache) -> None:
        self.asked = 0
        self._entries = entries
        self._held: WeakValueDictionary[Unit, Pixels] = WeakValueDictionary()
        self._on_their_way: set[Unit] = set()

    @property
    def held(self) -> int:
        return len(self._held)

    def receive(self, request: Request, sent: Iterable[Pixels]) -> None:
        self.cancel(request)
        for pixels in sent:
            request.pixels[pixels.unit] = self._held.setdefault(pixels.unit, pixels)

    def cancel(self, request: Request) -> None:
        """Stop counting on the request's answer. Others that wait for those units then ask for themselves."""
        self._on_their_way.difference_update(request.asked)
        request.asked = []

    def absent(self, request: Request, units: Iterable[Unit]) -> list[Unit]:
        """The units that cannot be had from the cache or from pixels, sharing what other requests hold."""
        lacking = []
        for unit in units:
            self._entries.touch(unit)
            if (pixels := self._held.get(unit)) is not None:
                request.pixels[unit] = pixels
            elif unit not in self._entries:
                lacking.append(unit)
        return lacking

    def ask(self, request: Request, units: Iterable[Unit]) -> list[Unit]:
        """Make the request the supplier of those units that nobody has asked for, and return them."""
        request.asked = [unit for unit in units if unit not in self._on_their_way]
        self._on_their_way.update(request.asked)
        self.asked += len(request.asked)
        return request.asked
