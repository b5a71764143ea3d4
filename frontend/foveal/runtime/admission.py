"""What open requests may hold together: places in the queue, and bytes. Each request carries a ticket."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from operator import attrgetter

from foveal.errors import Overloaded, RequestError
from foveal.runtime.trace import Trace
from foveal_shared.client import Client, current_client

MIB = 2**20


# Of each limit. Where others fill the queue with work that cannot give way, this much more is let in.
_RESERVE = 1 / 8
# An upload below this rate, after this long, gives way to any request.
_STALLED_BYTES_A_SECOND, _STALLED_SECONDS = 2**14, 0.5


class Backlog:
    """A lone client may use all, and then gives way to others. Bytes may be claimed from any thread."""

    def __init__(self, most_places: float = math.inf, most_bytes: float = math.inf) -> None:
        self.places = self.bytes = 0
        self.most_requests = math.inf  # the server lowers it to the connections that it can hold
        self._most_places, self._most_bytes = most_places, most_bytes
        self._tickets: dict[Ticket, None] = {}  # those that have a place, oldest first
        self._holders: Counter[tuple[Hashable, int]] = Counter()
        self._lock = threading.RLock()

    @contextmanager
    def ticket(self, owner: bytes = b"", trace: Trace | None = None) -> Iterator["Ticket"]:
        """For a request. The work that is begun inside the block counts as its own."""
        ticket = Ticket(self, owner, trace or Trace())
        token = current_client.set(Client(owner, id(ticket)))
        with closing(ticket):
            try:
                ticket.take_places(1)
                yield ticket
            finally:
                current_client.reset(token)

    def shared_ticket(self, owner: bytes) -> "closing[Ticket]":
        """Without a place, for work that several requests may share."""
        return closing(Ticket(self, owner, Trace()))

    def _make_room(
        self, claimant: "Ticket", size: float, held: Callable[["Ticket"], float], excess: Callable[[], float]
    ) -> bool:
        """End requests that must give way, until there is no `excess`. Returns whether that was reached."""
        while excess() > 0:
            totals = self._totals(claimant, size, held)
            able = [own for own in self._tickets if own.give_way and own is not claimant and held(own)]
            richer = [
                own
                for own in able
                if totals[own.owner] - held(own) >= totals[claimant.owner]
                or (own.is_uploading and totals[own.owner] > totals[claimant.owner])
            ]
            waiting = (own for own in reversed(richer) if own.trace.first_token_seconds is None)
            victim = max(waiting, key=lambda own: (totals[own.owner], own.is_uploading), default=None)
            victim = victim or next((own for own in able if own.is_stalled), None)
            if victim is None or victim.give_way is None:
                return False
            victim.close()
            victim.give_way()
        return True

    def _is_within_its_share(
        self, claimant: "Ticket", size: float, held: Callable[["Ticket"], float], most: float
    ) -> bool:
        totals = self._totals(claimant, size, held)
        return len(totals) > 1 and totals[claimant.owner] <= most / len(totals)

    def _totals(
        self, claimant: "Ticket", size: float, held: Callable[["Ticket"], float]
    ) -> dict[bytes, float]:
        """By owner, with a claim of this size granted."""
        totals = defaultdict(float, {claimant.owner: size})
        for ticket in self._tickets:
            totals[ticket.owner] += held(ticket)
        return totals


class Ticket:
    """Each claim comes before the memory that it stands for, and raises a `RequestError` past a limit."""

    def __init__(self, backlog: Backlog, owner: bytes, trace: Trace) -> None:
        self.owner = owner  # the hash of the request's API key, if the server has keys
        self.trace = trace
        self.give_way: Callable[[], object] | None = None  # ends the request with a 429, from any thread
        self.is_uploading = False
        self._backlog = backlog
        self._places = self._own_bytes = self._shared_bytes = 0
        self._shared: set[tuple[Hashable, int]] = set()
        self._closed = False

    @property
    def is_stalled(self) -> bool:
        seconds = self.trace.seconds if self.is_uploading else 0
        return seconds > _STALLED_SECONDS and self._own_bytes < seconds * _STALLED_BYTES_A_SECOND

    def take_places(self, count: int) -> None:
        """Have this many in all: one for each choice."""
        backlog, most = self._backlog, self._backlog._most_places
        with backlog._lock:
            if self._closed or count == self._places:
                return
            limit, more = f"the queue's limit of {most} choices (--max-num-queued-reqs)", count - self._places
            if count > most:
                raise RequestError(f"n: the request has {count} choices, above {limit}", "n")
            held = attrgetter("_places")
            if not backlog._make_room(self, more, held, lambda: backlog.places + more - most):
                is_small = backlog._is_within_its_share(self, more, held, most)
                # Among one key's requests, one of a few choices is not kept out by those of many.
                is_small |= count * (len(backlog._tickets) + 1) <= most * _RESERVE
                if not (is_small and backlog.places + more <= most + math.ceil(most * _RESERVE)):
                    raise Overloaded(f"the server is at {limit}; try again")
            if not self._places and not backlog._make_room(
                self, 1, lambda _: 1, lambda: len(backlog._tickets) + 1 - backlog.most_requests
            ):
                raise Overloaded("the server is at its limit of open files (ulimit -n); try again")
            self._set_places(count)

    def expect(self, size: int) -> None:
        """Refuse now what would not fit. It claims nothing: a size that is only announced blocks nobody."""
        with self._backlog._lock:
            self._check(size, size, is_claim=False)

    def hold(self, size: int) -> None:
        """Claim more bytes for this request alone."""
        with self._backlog._lock:
            if not self._closed:
                self._check(size, size)
                self._own_bytes += size
                self._backlog.bytes += size

    def share(self, key: Hashable, size: int) -> None:
        """Claim bytes that count once, however many requests name them by this key."""
        backlog, claim = self._backlog, (key, size)
        with backlog._lock:
            if not (self._closed or claim in self._shared):
                new = 0 if claim in backlog._holders else size
                self._check(size, new)
                self._shared.add(claim)
                self._shared_bytes += size
                backlog.bytes += 0 if claim in backlog._holders else size
                backlog._holders[claim] += 1

    @contextmanager
    def for_a_while(self) -> Iterator[None]:
        """The bytes that are claimed inside the block are given back at its end."""
        own_bytes, shared = self._own_bytes, set(self._shared)
        try:
            yield
        finally:
            with self._backlog._lock:
                self._give_back(own_bytes, shared)

    def close(self) -> None:
        with self._backlog._lock:
            self._closed = True
            self._set_places(0)
            self._give_back(0, set())

    def _give_back(self, kept_bytes: int, kept: set[tuple[Hashable, int]]) -> None:
        backlog, extra = self._backlog, max(self._own_bytes - kept_bytes, 0)
        backlog.bytes -= extra
        self._own_bytes -= extra
        for claim in self._shared - kept:
            self._shared_bytes -= claim[1]
            backlog._holders[claim] -= 1
            if not backlog._holders[claim]:
                del backlog._holders[claim]
                backlog.bytes -= claim[1]
        self._shared &= kept

    def _set_places(self, count: int) -> None:
        self._backlog.places += count - self._places
        self._places = count
        if count:
            self._backlog._tickets[self] = None
        else:
            self._backlog._tickets.pop(self, None)

    def _check(self, size: int, new: int, is_claim: bool = True) -> None:
        backlog, most = self._backlog, self._backlog._most_bytes
        too_large = _bytes_of(self) + size > most
        if not too_large and backlog.bytes + new <= most:
            return
        limit = f"the limit of {most / MIB:g} MiB for queued bytes (--max-queued-mb)"
        if too_large or len(backlog._tickets) <= 1:
            raise RequestError(
                f"the request's body, media, resized pixels and answer are above {limit}", status=413
            )
        is_within_its_share = backlog._is_within_its_share(self, new, _bytes_of, most)
        if is_claim:
            fits = backlog._make_room(self, new, _bytes_of, lambda: backlog.bytes + new - most)
            fits = fits or (is_within_its_share and backlog.bytes + new <= most * (1 + _RESERVE))
        else:
            fits = is_within_its_share or any(ticket.is_stalled for ticket in backlog._tickets)
        if not fits:
            raise Overloaded(f"open requests are at {limit}; try again")


def _bytes_of(ticket: Ticket) -> int:
    return ticket._own_bytes + ticket._shared_bytes
