"""Share slots, KV blocks and steps among owners (API keys), and among one owner's groups of choices."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from foveal_engine.scheduler.request import Request

TURN_TOKENS = 64  # after so many, a choice lets one with an equal share have its slot for a while
_FIXED_SHARE = 1 / 32  # of a full step: what the smallest one costs, since it still reads every weight
_LEAD = 2  # how much more than the lightest owner's step each other owner may add to it


class Slots:
    """Who runs now."""

    def __init__(self, running: Iterable[Request]) -> None:
        self._owners: Counter[bytes] = Counter()
        self._groups: Counter[tuple[bytes, int]] = Counter()
        for request in running:
            self.count(request, 1)

    def count(self, request: Request, change: int) -> None:
        self._owners[request.owner] += change
        self._groups[request.group] += change

    def in_turn(self, waiting: Sequence[Request]) -> list[Request]:
        """Owners take turns, and so do an owner's groups. Among equals, those that have begun go on first."""
        in_order = sorted(waiting, key=lambda request: (not request.paused_at, request.paused_at))
        by_group = _by_rank(in_order, [request.group for request in in_order], self._groups)
        return _by_rank(by_group, [request.owner for request in by_group], self._owners)

    def to_pause_for(
        self, request: Request, running: Collection[Request], takes_turns: bool
    ) -> Request | None:
        """One that has more than its share. Where they `take_turns`, also one that has had its turn."""

        def lead(other: Request) -> int:
            if other.owner != request.owner:
                return self._owners[other.owner] - self._owners[request.owner]
            return self._groups[other.group] - self._groups[request.group]

        over = [own for own in running if lead(own) > 1]
        over = over or [own for own in running if takes_turns and lead(own) == 1 and own.turn >= TURN_TOKENS]
        return max(
            over, key=lambda own: (self._owners[own.owner], self._groups[own.group], own.turn), default=None
        )


def _by_rank(requests: list[Request], keys: Sequence[object], held: Mapping[Any, int]) -> list[Request]:
    """By how many slots each one's client would hold before it."""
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
    """Which holder of blocks gives its own up.

    That is one with more than its share, or else the youngest of the `younger_ones` that has no less. The
    `oldest` of all never does and may take any, so it always advances.
    """
    blocks: Counter[bytes] = Counter()
    for holder in holders:
        blocks[holder.owner] += len(holder.blocks)
    choices = Counter(holder.group for holder in holders)
    blocks[request.owner] += needed
    choices[request.group] += not request.blocks

    def lead(other: Request) -> int:
        """Above 0 if it has more, and below 0 if it has less."""
        if other.owner != request.owner:
            return blocks[other.owner] - blocks[request.owner]
        return choices[other.group] - choices[request.group]

    def may_lose(other: Request) -> bool:
        is_younger = other.arrival > request.arrival and other in younger_ones
        # It must still have no less afterwards, or the two would take the blocks back and forth.
        has_more = lead(other) >= (1 if other.owner == request.owner else len(other.blocks))
        return has_more or (is_younger and (request is oldest or lead(other) >= 0))

    able = (own for own in holders if own is not request and own is not oldest and may_lose(own))
    return max(able, key=lambda own: (blocks[own.owner], choices[own.group], own.arrival), default=None)


class StepShares:
    """Keeps a step within a few times what its lightest owner alone would take.

    Each owner gains credit with every step, and pays for its work in decoder tokens. A batch of decodes and
    an encoder's layer are not cut, so they can leave a debt, and their owner sits out until it is paid.
    """

    def __init__(self, step_budget: int) -> None:
        self._budget = step_budget
        self.credit: dict[bytes, float] = {}

    def begin_step(self, demands: Mapping[bytes, float]) -> None:
        """From each owner that runs to the work before its next tokens."""
        gain = min(_LEAD * (min(demands.values()) + self._budget * _FIXED_SHARE), self._budget)
        self.credit = {owner: self.credit.get(owner, 0) for owner in demands}
        while True:
            self.credit = {owner: min(credit, gain) + gain for owner, credit in self.credit.items()}
            if max(self.credit.values()) >= 1:
                return
