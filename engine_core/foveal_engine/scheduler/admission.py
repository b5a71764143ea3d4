"""Decide which requests hold a batch slot and KV blocks.

A request is waiting, or running: it has a batch slot, and blocks for its next step. `fairness.py` says who
gives up a slot, which costs it only the wait, and who gives up blocks. The oldest request always advances.

With a store a request may also be in transfer. It keeps its slot and its blocks while those are read or
written, and no step runs it. Every transfer ends by a deadline.
"""

import math
from bisect import insort
from collections.abc import Sequence
from operator import attrgetter

from foveal_engine.scheduler.cache.encoder import EncoderCache
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pixels import PixelExchange
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.fairness import TURN_TOKENS, Slots, to_preempt_for, to_take_states_from
from foveal_engine.scheduler.prefix import Prefixes
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.transfers import Fetch, Save, Transfers
from foveal_shared.messages import Missing

_by_age = attrgetter("arrival")
_REVIEW_STEPS = 16  # while all slots are taken and nothing arrives, how often to ask whose turn it is
_PAUSED_SHARE = 1 / 8  # for each slot, how many more requests may have begun and be waiting for their turn


class Admission:
    """Each request is in one of three queues, oldest first. Only this class changes them."""

    def __init__(
        self,
        max_num_seqs: int,
        cache: KVCacheManager,
        entries: EncoderCache,
        prefixes: Prefixes,
        exchange: PixelExchange,
        transfers: Transfers,
    ) -> None:
        self.requests: dict[str, Request] = {}  # all of them by id, oldest first
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.in_transfer: list[Request] = []
        self.preemptions = 0
        self._max_num_seqs = max_num_seqs
        self._cache, self._states, self._entries = cache, cache.states, entries
        self._prefixes, self._exchange, self._transfers = prefixes, exchange, transfers
        self._review_at = 0  # the step at which waiting requests are considered even if no slot is free

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self.waiting.append(request)
        self.review()

    def remove(self, request: Request) -> None:
        """Forget a request, and give back all that it holds."""
        del self.requests[request.id]
        queues = self.running, self.in_transfer, self.waiting
        next(queue for queue in queues if request in queue).remove(request)
        self._transfers.cancel(request)
        self._exchange.cancel(request)
        self._release(request)
        request.inputs.clear()

    def review(self) -> None:
        """Consider the waiting requests in the next step, since one of them may now be able to start."""
        self._review_at = 0

    def keep_running(self) -> None:
        """Give each running request the blocks for its next step, and set aside those that cannot go on."""
        for request in list(self.running):
            if not (request.tables or request.only_encodes):  # preempted for another a moment ago
                continue
            if request.decoding and request.computed % BLOCK_TOKENS:  # its last block has room
                continue
            if (unit := request.next_unit) and self._exchange.absent(request, [unit]):
                _move(request, self.running, self.waiting)  # evicted since admission; it keeps its blocks
            elif not self._reserve(request, request.computed, 0, younger_ones=self.running + self.waiting):
                self._preempt(request)

    def admit(self, step: int) -> list[Missing]:
        """Start waiting requests in their turns, for as long as there are slots and blocks.

        Returns the events that ask the frontend for the pixels which waiting requests lack.
        """
        asks: list[Missing] = []
        if not self.waiting or (self._is_full and step < self._review_at):
            return asks
        longest_turn = max((request.turn for request in self.running), default=0)
        self._review_at = step + max(TURN_TOKENS - longest_turn, _REVIEW_STEPS)
        slots = Slots(self.running + self.in_transfer)
        paused = sum(bool(request.tables) for request in self.waiting)
        room = math.ceil(self._max_num_seqs * _PAUSED_SHARE) - paused
        for request in slots.in_turn(self.waiting):
            if request in self._transfers:  # its lookup is out, and no later request may pass it
                break
            if request.asked:
                continue
            displaced = None
            if self._is_full:
                displaced = slots.to_pause_for(request, self.running, bool(request.tables) or room > 0)
                if displaced is None:
                    break
            hit = 0 if request.tables else self._prefixes.hit(request)
            others = self.running + self.in_transfer
            if not request.tables and self._prefixes.follows_another(request, hit, others):
                continue
            start = self._prefixes.start(request, hit)
            needed = request.units_from(start)
            fetch = self._transfers.fetch_for(request, hit, self._exchange.unencoded(request, needed))
            if not fetch and (absent := self._exchange.absent(request, needed)):
                if units := self._exchange.ask(request, absent):
                    asks.append(Missing(request.id, units))
                continue
            resumes_at = fetch.position_after(len(fetch.blocks)) if fetch and fetch.blocks else start
            if not self._reserve(request, resumes_at, hit, younger_ones=self.waiting):
                if self.running or self.in_transfer:  # no later request may take what those give back
                    break
                continue  # an older request, further back, holds what it needs
            if displaced and self._is_full:
                self._pause(displaced, step)
                slots.count(displaced, -1)
                room -= not request.paused_at
            slots.count(request, 1)
            self._start(request, start, fetch)
        return asks

    def wants_to_admit(self, continuing: int, step: int) -> bool:
        """Whether a waiting request may start in the next step, beside so many that are still running."""
        may_admit = continuing < self._max_num_seqs or step >= self._review_at
        return may_admit and not all(request.asked for request in self.waiting)

    def begin_save(self, save: Save) -> None:
        _move(save.request, self.running, self.in_transfer)
        self._transfers.send(save)

    def end_save(self, request: Request) -> None:
        _move(request, self.in_transfer, self.running)

    def end_fetch(self, request: Request) -> None:
        if not request.computed:  # it is admitted like any other, and finds its prefix in the pool
            self._release(request)
        _move(request, self.in_transfer, self.waiting)

    @property
    def _is_full(self) -> bool:
        return len(self.running) + len(self.in_transfer) >= self._max_num_seqs

    def _start(self, request: Request, start: int, fetch: Fetch | None) -> None:
        request.turn = request.paused_at = 0
        if fetch:
            if fetch.blocks and self._states:
                fetch.slot = self._states.begin_fetch(request)
            _move(request, self.waiting, self.in_transfer)
            self._transfers.send(fetch)
            return
        request.computed = start
        if request.cached_tokens is None:
            request.cached_tokens = start
        _move(request, self.waiting, self.running)

    def _reserve(self, request: Request, start: int, hit: int, younger_ones: Sequence[Request]) -> bool:
        """Get the blocks for a step from `start` on. Among equals, only `younger_ones` give theirs up."""
        if request.only_encodes:
            return True
        while not self._cache.allocate(request, start, hit):
            needed = sum(map(len, self._cache.wanted(request, start, hit)))
            holders = [other for other in self.running + self.waiting if other.tables]
            oldest = next(iter(self.requests.values()))
            lacks_states = not self._states.has_room_for(request)
            victim = to_take_states_from(self.waiting, oldest) if lacks_states else None
            victim = victim or to_preempt_for(request, needed, holders, set(younger_ones), oldest)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _pause(self, request: Request, step: int) -> None:
        """Take a request's slot. It keeps its blocks, unless it has cross-attention.

        Such a request keeps a large encoder entry pinned, and only the number of slots bounds those.
        """
        request.paused_at = step
        if request.context_unit:
            self._preempt(request)
        else:
            _move(request, self.running, self.waiting)

    def _preempt(self, request: Request) -> None:
        self.preemptions += 1
        self._release(request)
        if request in self.running:
            _move(request, self.running, self.waiting)

    def _release(self, request: Request) -> None:
        self._cache.release(request)
        for entry in request.pinned.values():
            self._entries.unpin(entry)
        request.pinned, request.context, request.vector, request.computed = {}, None, None, 0


def _move(request: Request, source: list[Request], target: list[Request]) -> None:
    source.remove(request)
    insort(target, request, key=_by_age)
