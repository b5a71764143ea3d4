"""Share slots, KV blocks and steps among owners (API keys), and among one owner's groups of choices."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from foveal_engine.scheduler.request import Request

TURN_TOKENS = 64  # after so many, a choice gives its slot to a waiting one with an equal share
_FIXED_SHARE = 1 / 32  # the least that a step costs, as a share of a full one: it still reads every weight
_LEAD = 2  # how much more than the lightest owner's step each other owner may add to it


class Slots:
    """Counts the batch slots that each owner and each group holds."""

    def __init__(self, running: Iterable[Request]) -> None:
        self._owners: Counter[bytes] = Counter()
        self._groups: Counter[tuple[bytes, int]] = Counter()
        for request in running:
            self.count(request, 1)

    def count(self, request: Request, change: int) -> None:
        self._owners[request.owner] += change
        self._groups[request.group] += change

    def in_turn(self, waiting: Sequence[Request]) -> list[Request]:
        """Sort waiting requests so that owners and their groups take turns. Paused ones go first in a tie."""
        in_order = sorted(
            waiting, key=lambda request: (request.is_background, not request.paused_at, request.paused_at)
        )
        by_group = _by_rank(in_order, [request.group for request in in_order], self._groups)
        return _by_rank(by_group, [request.owner for request in by_group], self._owners)

    def to_pause_for(
        self, request: Request, running: Collection[Request], takes_turns: bool
    ) -> Request | None:
        """Pick a request with more than its share to give up its slot, or else one whose turn is over."""

        def lead(other: Request) -> int:
            if other.owner != request.owner:
                return self._owners[other.owner] - self._owners[request.owner]
            return self._groups[other.group] - self._groups[request.group]

        over = [other for other in running if lead(other) > 1]
        if takes_turns and not over:
            over = [other for other in running if lead(other) == 1 and other.turn >= TURN_TOKENS]
        return max(over, key=lambda r: (self._owners[r.owner], self._groups[r.group], r.turn), default=None)


def _by_rank(requests: list[Request], keys: Sequence[object], held: Mapping[Any, int]) -> list[Request]:
    """Sort requests by how many slots their key would hold before they got one."""
    ranks, counts = [], defaultdict(int, held)
    for key in keys:
        ranks.append(counts[key])
        counts[key] += 1
    return [requests[index] for index in sorted(range(len(requests)), key=ranks.__getitem__)]


def to_preempt_for(
    request: Request,
    needed: int,
    holders: Collection[Request],
    younger_ones: Collection[Request],
    oldest: Request,
) -> Request | None:
    """Pick the holder that gives up its blocks for this request.

    That is one with more than its share, or else the youngest of the `younger_ones` that has no less. The
    `oldest` request never gives up its blocks and may take any other's, so it always advances.
    """
    blocks: Counter[bytes] = Counter()
    for holder in holders:
        blocks[holder.owner] += holder.held_blocks
    choices = Counter(holder.group for holder in holders)
    blocks[request.owner] += needed
    choices[request.group] += not request.tables

    def lead(other: Request) -> int:
        """Above 0 if it has more, and below 0 if it has less."""
        if other.owner != request.owner:
            return blocks[other.owner] - blocks[request.owner]
        return choices[other.group] - choices[request.group]

    def may_lose(other: Request) -> bool:
        is_younger = other.arrival > request.arrival and other in younger_ones
        # It must still have no less afterwards, or the two would take the blocks back and forth.
        has_more = lead(other) >= (1 if other.owner == request.owner else other.held_blocks)
        return has_more or (is_younger and (request is oldest or lead(other) >= 0))

    able = (other for other in holders if other is not request and other is not oldest and may_lose(other))
    return max(able, key=lambda r: (blocks[r.owner], choices[r.group], r.arrival), default=None)


def to_take_states_from(waiting: Sequence[Request], oldest: Request) -> Request | None:
    """Pick the waiting request that gives up its states' slots: the youngest of the owner with the most.

    There are slots for all that may run at once, so only those that wait can cause a shortage.
    """
    holders = [request for request in waiting if request.tables and request is not oldest]
    held = Counter(holder.owner for holder in holders)
    return max(holders, key=lambda holder: (held[holder.owner], holder.arrival), default=None)


class StepShares:
    """Keeps a step within a few times what its lightest owner alone would take.

    Each owner gains credit with every step, and pays for its work in decoder tokens. A batch of decodes and
    an encoder's layer are not cut, so they can leave a debt, and their owner sits out until it is paid.
    """

    def __init__(self, step_budget: int) -> None:
        self._budget = step_budget
        self.credit: dict[bytes, float] = {}

    def begin_step(self, demands: Mapping[bytes, float]) -> None:
        """Add a step's credit. `demands` gives each running owner's work before its next tokens."""
        gain = min(_LEAD * (min(demands.values()) + self._budget * _FIXED_SHARE), self._budget)
        self.credit = {owner: self.credit.get(owner, 0) for owner in demands}
        while True:
            self.credit = {owner: min(credit, gain) + gain for owner, credit in self.credit.items()}
            if max(self.credit.values()) >= 1:
                return
