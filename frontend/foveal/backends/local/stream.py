"""One caller's choices on a local engine: submit them, supply the pixels that it lacks, pass on the tokens.

A stream keeps every token, so it can leave an engine at any moment and go on later, there or on another.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from foveal.backends.base import MAX_UNREAD, Choice, TokenStream
from foveal.backends.local.process import EngineProcess
from foveal.backends.router import Marks, marks_of
from foveal.errors import EngineError, bad_request
from foveal.inputs.prompt import PreparedPrompt
from foveal.media.item import Item
from foveal.media.processor import MediaProcessor
from foveal.runtime.tasks import abandon, gather_in_order
from foveal_shared.client import current_client
from foveal_shared.keys import ItemKey
from foveal_shared.messages import Abort, Failed, Missing, Pixels, Submit, Supply, Token, Unit


class Stream(TokenStream):
    """The engine knows a choice by a new id at each submission.

    At `MAX_UNREAD` tokens the stream leaves the engine, until its reader has taken half of them.
    `on_progress` is called for each token, and when no choice is left.
    """

    def __init__(
        self,
        choices: Sequence[Choice],
        library: MediaProcessor,
        ids: Iterator[str],
        on_progress: Callable[["Stream"], None],
    ) -> None:
        super().__init__(len(choices))
        self._choices, self._library, self._ids, self._on_progress = choices, library, ids, on_progress
        self._units: dict[ItemKey, tuple[Unit, ...]] = {}
        self._at_hand: dict[Unit, Pixels] = {}
        self.engine: EngineProcess | None = None
        self._unfinished: dict[int, list[int]] = {index: [] for index in range(len(choices))}  # with tokens
        self._submitted: dict[str, int] = {}
        self._firsts: dict[int, Token] = {}
        self._supplying: set[asyncio.Task[None]] = set()
        self._seed = secrets.randbits(63)  # for want of the caller's: a resumed choice draws as before
        self._backed_up = False
        self._owner, self._group = current_client.get().owner, id(self)

    @property
    def in_flight(self) -> bool:
        return bool(self._submitted)

    @property
    def load(self) -> int:
        return len(self._unfinished)

    def marks(self) -> Marks:
        prompts = (choice.prompt for choice in self._choices if choice.number == 0)
        each = (marks_of(own.tenant, own.tokens, own.spans, self._units_of(own)) for own in prompts)
        return {mark: work for marks in each for mark, work in marks.items()}

    async def make_units(self) -> None:
        items = {item.key: item for choice in self._choices for item in choice.prompt.items}
        made = await gather_in_order(map(self._library.units, items.values()))
        self._units = {key: units for key, (units, _) in zip(items, made, strict=True)}
        # Pixels that are at hand go along, once: the engine shares them between requests.
        self._at_hand = {pixels.unit: pixels for _, pieces in made for pixels in pieces}

    def run_on(self, engine: EngineProcess | None) -> None:
        """`None` makes it wait."""
        if engine is not self.engine:
            self._withdraw()
            self.engine = engine
            self._submit()

    def abort(self, index: int) -> None:
        super().abort(index)
        self._unfinished.pop(index, None)
        self._abort([request_id for request_id, own in self._submitted.items() if own == index])
        if not self._unfinished:
            self.close()

    def close(self) -> None:
        self._withdraw()
        self._unfinished.clear()
        self._on_progress(self)

    def hear(self, event: Token | Missing | Failed) -> None:
        """An event for a submission that was withdrawn is dropped. Its token will be drawn again."""
        if (index := self._submitted.get(event.request_id)) is None:
            return
        if isinstance(event, Token):
            self._take(index, event)
        elif isinstance(event, Failed):
            self.fail(bad_request(event.field, event.message) if event.field else EngineError(event.message))
        else:
            # Its own task: other requests may wait for these units, and this stream's reader may be slow.
            task = asyncio.create_task(self._supply(event, self._choices[index].prompt.items))
            self._supplying.add(task)
            task.add_done_callback(self._supplying.discard)

    def _make_room(self) -> None:
        if self._backed_up and self._inbox.qsize() <= MAX_UNREAD // 2:
            self._backed_up = False
            self._submit()

    def _take(self, index: int, token: Token) -> None:
        first = self._firsts.setdefault(index, token)
        if token.request_id != first.request_id:  # resumed; the prompt's counts are those of its first run
            token = replace(token, cached_tokens=first.cached_tokens, encoded_tokens=first.encoded_tokens)
        self._unfinished[index].append(token.token)
        if token.finish_reason:
            del self._unfinished[index], self._submitted[token.request_id]
        self._inbox.put_nowait((index, token))
        if self._inbox.qsize() >= MAX_UNREAD:
            self._backed_up = True
            self._withdraw()
        self._on_progress(self)

    def _submit(self) -> None:
        if self.engine is None or self._backed_up:
            return
        for index, generated in self._unfinished.items():
            choice, request_id = self._choices[index], next(self._ids)
            units, sampling = self._units_of(choice.prompt), choice.sampling
            submit = Submit(
                tokens=choice.prompt.tokens,
                sampling=replace(sampling, seed=self._seed) if sampling.seed is None else sampling,
                generated=tuple(generated),
                choice=choice.number,
                tenant=choice.prompt.tenant,
                owner=self._owner,
                group=self._group,
                units=units,
                spans=choice.prompt.spans,
                pixels=tuple(self._at_hand.pop(unit) for unit in units if unit in self._at_hand),
            )
            self._submitted[request_id] = index
            self.engine.send(request_id, submit)

    def _units_of(self, prompt: PreparedPrompt) -> tuple[Unit, ...]:
        return tuple(unit for item in prompt.items for unit in self._units[item.key])

    def _withdraw(self) -> None:
        self._abort(list(self._submitted))
        for task in self._supplying:
            abandon(task)

    def _abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            assert self.engine is not None
            del self._submitted[request_id]
            self.engine.send(request_id, Abort())

    async def _supply(self, missing: Missing, items: Iterable[Item]) -> None:
        owners, units = {item.key: item for item in items}.values(), set(missing.units)
        try:
            made = await gather_in_order(self._library.pixels(i, self._units[i.key], units) for i in owners)
        except Exception as error:
            self.fail(error)
            return
        assert self.engine is not None, "leaving an engine cancels this task"
        pixels = {pixels.unit: pixels for pieces in made for pixels in pieces}
        self.engine.send(missing.request_id, Supply(tuple(pixels.values())))
