"""One caller's choices on a local engine: submit them, supply the pixels that it lacks, pass on the tokens.

A stream keeps every token, so it can leave an engine at any moment and go on later, there or on another.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from foveal.backends.base import MAX_UNREAD, Choice, TokenStream
from foveal.backends.local.early import EarlyEncoding
from foveal.backends.local.process import EngineProcess
from foveal.backends.router import Hashes, placeholder_units, prefix_hashes
from foveal.errors import EngineError, bad_request
from foveal.inputs.prompt import PreparedPrompt
from foveal.media.units import Item
from foveal.runtime.tasks import abandon, gather_in_order
from foveal_shared.client import current_client
from foveal_shared.keys import ItemKey
from foveal_shared.messages import Abort, Failed, Missing, Pixels, Submit, Supply, Token, Unit


class Stream(TokenStream):
    """Each submission of a choice takes a new request id from `ids`.

    With `MAX_UNREAD` unread tokens the stream leaves the engine, until its reader has taken half of them.
    `on_progress` is called for each token, and when no choice is left.
    """

    def __init__(
        self, choices: Sequence[Choice], ids: Iterator[str], on_progress: Callable[["Stream"], None]
    ) -> None:
        super().__init__(len(choices))
        self.engine: EngineProcess | None = None
        self._choices, self._ids, self._on_progress = choices, ids, on_progress
        self._items = {item.key: item for choice in choices for item in choice.prompt.items}
        self._units: dict[ItemKey, tuple[Unit, ...]] = {}
        self._pixels: dict[Unit, Pixels] = {}  # made to learn their keys; the engine may still need them
        self._early: EarlyEncoding | None = None
        self._held_back: list[Token] = []
        self._unfinished: dict[int, list[int]] = {index: [] for index in range(len(choices))}  # with tokens
        self._submitted: dict[str, int] = {}
        self._first_tokens: dict[int, Token] = {}
        self._supplying: set[asyncio.Task[None]] = set()
        self._seed = secrets.randbits(63)  # if the caller gave none, so that a resumed choice draws as before
        self._backed_up = False
        self._owner, self._group = current_client.get().owner, id(self)

    @property
    def has_units(self) -> bool:
        return len(self._units) == len(self._items)

    @property
    def in_flight(self) -> bool:
        return bool(self._submitted or (self._early and self._early.request_id))

    @property
    def load(self) -> int:
        return len(self._unfinished)

    def should_encode_early(self) -> bool:
        """Whether it is one prompt with a clip or pages to decode, whose KV is not from another server."""
        first, last = self._choices[0], self._choices[-1]
        transfer = (first.sampling.extra_args or {}).get("kv_transfer_params")
        is_prefilled_elsewhere = isinstance(transfer, dict) and transfer.get("do_remote_prefill")
        if first.prompt is not last.prompt or is_prefilled_elsewhere:
            return False
        new = [i for i in self._items.values() if (i.part.page or i.pictures[1:]) and None in i.known_units()]
        return sum(len(item.pictures) for item in new) > 1

    async def make_units(self) -> None:
        """Decode the new pictures. If the stream is on an engine already, that encodes them as they come."""
        if self.engine:
            self._early = EarlyEncoding(
                self.engine, self._ids, self._choices[0].prompt, self._owner, self._group
            )
        on_early = self._early.add if self._early else None
        pending = set(self._items)

        async def make(item: Item) -> tuple[tuple[Unit, ...], list[Pixels]]:
            units, item_pixels = await item.make_units(on_early)
            pending.remove(item.key)
            if on_early and pending and item.part.page:
                for pixels in item_pixels:
                    on_early(pixels)
            return units, item_pixels

        made = await gather_in_order(map(make, self._items.values()))
        self._units = {key: units for key, (units, _) in zip(self._items, made, strict=True)}
        self._pixels = {pixels.unit: pixels for _, item_pixels in made for pixels in item_pixels}
        if self._early:
            self._early.stop()
        self._submit()

    def prefix_hashes(self) -> Hashes:
        prompts = (choice.prompt for choice in self._choices if choice.number == 0)
        each = (prefix_hashes(p.scope, p.tokens, p.spans, self._units_of(p)) for p in prompts)
        return {key: work for hashes in each for key, work in hashes.items()}

    def run_on(self, engine: EngineProcess | None) -> None:
        """Move to this engine. With `None`, leave the present one and wait."""
        if engine is not self.engine:
            self._withdraw()
            self.engine = engine
            self._submit()

    def abort(self, index: int) -> None:
        super().abort(index)
        self._unfinished.pop(index, None)
        self._abort([request_id for request_id, choice in self._submitted.items() if choice == index])
        if not self._unfinished:
            self.close()

    def close(self) -> None:
        self._withdraw()
        self._unfinished.clear()
        self._on_progress(self)

    def handle(self, event: Token | Missing | Failed) -> None:
        """Take an engine's event. A token of a withdrawn submission is dropped, and will be drawn again."""
        if self._early and event.request_id == self._early.request_id:
            self._early.finish(event if isinstance(event, Token) else None)
            while self._held_back:
                self.handle(self._held_back.pop(0))
        elif (index := self._submitted.get(event.request_id)) is None:
            return
        elif isinstance(event, Failed):
            self.fail(bad_request(event.field, event.message) if event.field else EngineError(event.message))
        elif isinstance(event, Missing):
            # In a task, since other requests may wait for these units and this stream's reader may be slow.
            task = asyncio.create_task(self._supply(event, self._choices[index].prompt.items))
            self._supplying.add(task)
            task.add_done_callback(self._supplying.discard)
        elif self._early and self._early.request_id:
            self._held_back.append(event)  # its count of encoded tokens is not complete yet
        else:
            self._take(index, event)

    def _make_room(self) -> None:
        if self._backed_up and self._inbox.qsize() <= MAX_UNREAD // 2:
            self._backed_up = False
            self._submit()

    def _take(self, index: int, token: Token) -> None:
        if self._early:
            token = self._early.add_counts(token, is_first_choice=index == 0)
            self._early.close()
            self._pixels.clear()
        first = self._first_tokens.setdefault(index, token)
        if token.request_id != first.request_id:  # a resumed choice keeps the counts of its first run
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
        """Submit the unfinished choices, if the stream has an engine and its units.

        Each unit's pixels are sent once, since the engine shares them between choices. Those that were sent
        early are kept, in case it asks for them again.
        """
        if self.engine is None or self._backed_up or not self.has_units:
            return
        unsent = self._pixels.keys() - (self._early.sent if self._early else ())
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
                item_ends=tuple(sum(item.whole) for item in choice.prompt.item_ranges),
                prediction=choice.prediction,
                is_background=choice.is_background,
                adapter=choice.prompt.adapter,
                pixels=tuple(self._pixels.pop(u) for u in units if u in unsent and u in self._pixels),
            )
            self._submitted[request_id] = index
            self.engine.send(request_id, submit)

    def _units_of(self, prompt: PreparedPrompt) -> tuple[Unit, ...]:
        """A prompt's units. For routing before the pictures are decoded, new units get placeholders."""
        if self.has_units:
            return tuple(unit for item in prompt.items for unit in self._units[item.key])
        pairs = (zip(item.known_units(), placeholder_units(item), strict=True) for item in prompt.items)
        return tuple(known or placeholder for pair in pairs for known, placeholder in pair)

    def _withdraw(self) -> None:
        self._abort(list(self._submitted))
        for task in self._supplying:
            abandon(task)
        if self._early:  # it is not begun again, so a stream that still decodes never becomes a suspect
            self._early.close()
            self._early, self._held_back = None, []

    def _abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            assert self.engine is not None
            del self._submitted[request_id]
            self.engine.send(request_id, Abort())

    async def _supply(self, missing: Missing, items: Iterable[Item]) -> None:
        pixels = {unit: self._pixels[unit] for unit in missing.units if unit in self._pixels}
        distinct, wanted = {item.key: item for item in items}.values(), set(missing.units) - pixels.keys()
        try:
            made = await gather_in_order(item.make_pixels(self._units[item.key], wanted) for item in distinct)
        except Exception as error:
            self.fail(error)
            return
        assert self.engine is not None, "leaving an engine cancels this task"
        pixels |= {each.unit: each for item_pixels in made for each in item_pixels}
        self.engine.send(missing.request_id, Supply(tuple(pixels.values())))
