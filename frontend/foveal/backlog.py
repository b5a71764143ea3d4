"""What open requests may hold together: places in the queue, and bytes. Each request carries a ticket."""

import math
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from foveal.errors import Overloaded, RequestError
from foveal.trace import Trace

MIB = 2**20


class Backlog:
    """Bytes may be claimed from any thread."""

    def __init__(self, most_places: float = math.inf, most_bytes: float = math.inf) -> None:
        self.places = self.bytes = 0
        self._most_places, self._most_bytes = most_places, most_bytes
        self._requests = 0
        self._holders: Counter[tuple[Hashable, int]] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def ticket(self, owner: bytes = b"", places: int = 1, trace: Trace | None = None) -> Iterator["Ticket"]:
        """One without a place is for work that several requests may share."""
        ticket = Ticket(self, owner, trace or Trace())
        try:
            ticket.take_places(places)
            yield ticket
        finally:
            ticket.close()


class Ticket:
    """Each claim comes before the memory that it stands for, and raises a `RequestError` past a limit."""

    def __init__(self, backlog: Backlog, owner: bytes, trace: Trace) -> None:
        self.owner = owner  # the hash of the request's API key, if the server has keys
        self.trace = trace
        self._backlog = backlog
        self._places = self._own_bytes = self._shared_bytes = 0
        self._shared: set[tuple[Hashable, int]] = set()
        self._closed = False

    def take_places(self, count: int) -> None:
        """Have this many in all: one for each choice."""
        backlog = self._backlog
        with backlog._lock:
            if backlog.places + count - self._places > backlog._most_places:
                limit = f"the queue's limit of {backlog._most_places} choices (--max-num-queued-reqs)"
                if count > backlog._most_places:
                    raise RequestError(f"n: the request has {count} choices, above {limit}", "n")
                raise Overloaded(f"the server is at {limit}; try again")
            self._set_places(count)

    def expect(self, size: int) -> None:
        """Refuse now what would not fit. It claims nothing: a size that is only announced blocks nobody."""
        with self._backlog._lock:
            self._check(size, size)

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
                backlog._holders[claim] += 1
                backlog.bytes += new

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
        self._backlog._requests += bool(count) - bool(self._places)
        self._places = count

    def _check(self, size: int, new: int) -> None:
        backlog = self._backlog
        too_large = self._own_bytes + self._shared_bytes + size > backlog._most_bytes
        if too_large or backlog.bytes + new > backlog._most_bytes:
            limit = f"the limit of {backlog._most_bytes / MIB:g} MiB for queued bytes (--max-queued-mb)"
            if too_large or backlog._requests <= 1:
                problem = "the request's body, media, resized pixels and answer are"
                raise RequestError(f"{problem} above {limit}", status=413)
            raise Overloaded(f"open requests are at {limit}; try again")
