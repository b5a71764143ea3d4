"""One caller's choices on an engine: submit them, supply the pixels that it lacks, pass on the tokens."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from msgspec import Struct

from foveal.backends.process import EngineProcess
from foveal.errors import EngineError
from foveal.media.item import Item
from foveal.media.library import MediaLibrary
from foveal.prompt import Intermediate
from foveal.tasks import abandon, gather_in_order
from foveal_shared.keys import ItemKey
from foveal_shared.messages import Abort, Failed, Missing, Pixels, RequestEvent, Submit, Supply, Token, Unit
from foveal_shared.sampling import SamplingParams


class Choice(Struct, frozen=True):
    """One of a prompt's `n` answers. To the engine it is a request of its own."""

    prompt: Intermediate
    sampling: SamplingParams
    number: int


class Stream:
    """Choices are known to the caller by their index, and to the engine by their request id."""

    def __init__(self, engine: EngineProcess, library: MediaLibrary, choices: dict[str, Choice]) -> None:
        self.request_ids = list(choices)
        self._engine = engine
        self._library = library
        self._choices = choices
        self._open: dict[str, int] = {}
        self._units: dict[ItemKey, tuple[Unit, ...]] = {}
        self._inbox: asyncio.Queue[Token | Exception] = asyncio.Queue()
        self._supplying: set[asyncio.Task[None]] = set()

    async def submit(self) -> None:
        items = {item.key: item for choice in self._choices.values() for item in choice.prompt.items}
        made = await gather_in_order(map(self._library.units, items.values()))
        self._units = {key: units for key, (units, _) in zip(items, made, strict=True)}
        # Pixels that are at hand go along, once: the engine shares them between requests.
        at_hand = {pixels.unit: pixels for _, pieces in made for pixels in pieces}
        for index, (request_id, choice) in enumerate(self._choices.items()):
            units = tuple(unit for item in choice.prompt.items for unit in self._units[item.key])
            submit = Submit(
                tokens=choice.prompt.tokens,
                sampling=choice.sampling,
                choice=choice.number,
                tenant=choice.prompt.tenant,
                units=units,
                spans=choice.prompt.spans,
                pixels=tuple(at_hand.pop(unit) for unit in units if unit in at_hand),
            )
            self._open[request_id] = index
            self._engine.send(request_id, submit)

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Each token with its choice's index, until every choice has ended or been aborted."""
        while self._open:
            event = await self._inbox.get()
            if isinstance(event, Exception):
                raise event
            if (index := self._open.get(event.request_id)) is not None:
                if event.finish_reason:
                    del self._open[event.request_id]
                yield index, event

    def abort(self, index: int) -> None:
        if self._open.pop(self.request_ids[index], None) is not None:
            self._engine.send(self.request_ids[index], Abort())

    def close(self) -> None:
        for index in list(self._open.values()):
            self.abort(index)
        for task in self._supplying:
            abandon(task)

    def hear(self, event: RequestEvent | EngineError) -> None:
        if isinstance(event, Missing):
            # Its own task: other requests may wait for these units, and this stream's reader may be slow.
            task = asyncio.create_task(self._supply(event))
            self._supplying.add(task)
            task.add_done_callback(self._supplying.discard)
        elif isinstance(event, Failed) and event.request_id in self._open:
            self._inbox.put_nowait(EngineError(event.message))
        elif isinstance(event, Token | EngineError):
            self._inbox.put_nowait(event)

    async def _supply(self, missing: Missing) -> None:
        try:
            pixels = await self._make(set(missing.units), self._choices[missing.request_id].prompt.items)
        except Exception as error:
            self._engine.send(missing.request_id, Abort())
            self._inbox.put_nowait(error)
        else:
            self._engine.send(missing.request_id, Supply(pixels))

    async def _make(self, units: set[Unit], items: Iterable[Item]) -> tuple[Pixels, ...]:
        owners = {item.key: item for item in items}.values()
        made = await gather_in_order(self._library.pixels(i, self._units[i.key], units) for i in owners)
        return tuple({pixels.unit: pixels for pieces in made for pixels in pieces}.values())
