"""Limit the choices and the bytes that open requests hold. Each request carries a reservation."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from operator import attrgetter
from time import perf_counter

from foveal.errors import Overloaded, RequestError
from foveal.runtime.trace import Trace
from foveal_shared.client import Client, current_client

MIB = 2**20
# If others fill the queue with requests that cannot be evicted, a limit may be exceeded by this fraction.
_HEADROOM = 1 / 8
# An upload below this rate, after this long, is evicted for any request.
_STALLED_BYTES_A_SECOND, _STALLED_SECONDS = 2**14, 0.5


class Admission:
    """The server's limits, shared by its API keys. Claims are thread-safe.

    One key may fill the queue while it is alone. When others come, its requests are evicted to make room.
    """

    def __init__(self, most_choices: float = math.inf, most_bytes: float = math.inf) -> None:
        self.choices = self.bytes = 0
        self.most_requests = math.inf  # the server lowers it to the connections that it can hold
        self._most_choices, self._most_bytes = most_choices, most_bytes
        self._reservations: dict[Reservation, None] = {}  # those with choices in the queue, oldest first
        self._holders: Counter[tuple[Hashable, int]] = Counter()
        self._lock = threading.RLock()

    @contextmanager
    def reserve(self, owner: bytes = b"", trace: Trace | None = None) -> Iterator["Reservation"]:
        """Admit a request. Work that starts inside the block is attributed to it."""
        reservation = Reservation(self, owner, trace or Trace())
        token = current_client.set(Client(owner, id(reservation)))
        with closing(reservation):
            try:
                reservation.reserve_choices(1)
                yield reservation
            finally:
                current_client.reset(token)

    def shared_reservation(self, owner: bytes) -> "closing[Reservation]":
        """Make a reservation of bytes only, for work that several requests may share."""
        return closing(Reservation(self, owner, Trace()))

    def _make_room(
        self,
        claimant: "Reservation",
        size: float,
        held: Callable[["Reservation"], float],
        excess: Callable[[], float],
    ) -> bool:
        """Evict requests that hold more than their share or have stalled. True once no `excess` is left."""
        while excess() > 0:
            totals = self._totals(claimant, size, held)
            evictable = [
                other for other in self._reservations if other.evict and other is not claimant and held(other)
            ]
            larger = [
                other
                for other in evictable
                if totals[other.owner] - held(other) >= totals[claimant.owner]
                or (other.is_uploading and totals[other.owner] > totals[claimant.owner])
            ]
            waiting = (other for other in reversed(larger) if other.trace.first_token_seconds is None)
            victim = max(waiting, key=lambda other: (totals[other.owner], other.is_uploading), default=None)
            victim = victim or next((other for other in evictable if other.is_stalled), None)
            if victim is None or victim.evict is None:
                return False
            victim.close()
            victim.evict()
        return True

    def _is_within_its_share(
        self, claimant: "Reservation", size: float, held: Callable[["Reservation"], float], most: float
    ) -> bool:
        totals = self._totals(claimant, size, held)
        return len(totals) > 1 and totals[claimant.owner] <= most / len(totals)

    def _totals(
        self, claimant: "Reservation", size: float, held: Callable[["Reservation"], float]
    ) -> dict[bytes, float]:
        """Sum up what each owner would hold if this claim were granted."""
        totals = defaultdict(float, {claimant.owner: size})
        for reservation in self._reservations:
            totals[reservation.owner] += held(reservation)
        return totals


class Reservation:
    """What one request holds. Claim memory before using it; a claim past a limit raises `RequestError`."""

    def __init__(self, admission: Admission, owner: bytes, trace: Trace) -> None:
        self.owner = owner  # the hash of the request's API key, if the server has keys
        self.trace = trace
        self.evict: Callable[[], object] | None = None  # ends the request with a 429, from any thread
        self.is_uploading = False
        self.stalls_at = math.inf  # when a live connection will have been silent for too long
        self._admission = admission
        self._choices = self._private_bytes = self._shared_bytes = 0
        self._shared: set[tuple[Hashable, int]] = set()
        self._closed = False

    @property
    def is_stalled(self) -> bool:
        seconds = self.trace.seconds if self.is_uploading else 0
        is_slow = seconds > _STALLED_SECONDS and self._private_bytes < seconds * _STALLED_BYTES_A_SECOND
        return is_slow or perf_counter() > self.stalls_at

    def reserve_choices(self, count: int) -> None:
        """Set the number of choices that this request has in the queue."""
        admission, most = self._admission, self._admission._most_choices
        with admission._lock:
            if self._closed or count == self._choices:
                return
            limit = f"the queue's limit of {most} choices (--max-num-queued-reqs)"
            more = count - self._choices
            if count > most:
                raise RequestError(f"n: the request has {count} choices, above {limit}", "n")
            held = attrgetter("_choices")
            if not admission._make_room(self, more, held, lambda: admission.choices + more - most):
                is_small = admission._is_within_its_share(self, more, held, most)
                # Even within one API key, a request with few choices is not kept out by those with many.
                is_small |= count * (len(admission._reservations) + 1) <= most * _HEADROOM
                if not (is_small and admission.choices + more <= most + math.ceil(most * _HEADROOM)):
                    raise Overloaded(f"the server is at {limit}; try again")
            if not self._choices and not admission._make_room(
                self, 1, lambda _: 1, lambda: len(admission._reservations) + 1 - admission.most_requests
            ):
                raise Overloaded("the server is at its limit of open files (ulimit -n); try again")
            self._set_choices(count)

    def expect(self, size: int) -> None:
        """Refuse a size that would not fit. It is not claimed, so announcing a size blocks nobody."""
        with self._admission._lock:
            self._check(size, size, is_claim=False)

    def hold(self, size: int) -> None:
        """Claim more bytes for this request alone."""
        with self._admission._lock:
            if not self._closed:
                self._check(size, size)
                self._private_bytes += size
                self._admission.bytes += size

    def hold_only(self, size: int) -> None:
        """Raise or lower the bytes of this request alone to this size."""
        with self._admission._lock:
            if size > self._private_bytes:
                self.hold(size - self._private_bytes)
            else:
                self._release(size, self._shared)

    def share(self, key: Hashable, size: int) -> None:
        """Claim bytes that count once, however many requests name them by this key."""
        admission, claim = self._admission, (key, size)
        with admission._lock:
            if not (self._closed or claim in self._shared):
                new = 0 if claim in admission._holders else size
                self._check(size, new)
                self._shared.add(claim)
                self._shared_bytes += size
                admission.bytes += 0 if claim in admission._holders else size
                admission._holders[claim] += 1

    @contextmanager
    def temporary_claims(self) -> Iterator[None]:
        """Release, at the end of the block, the bytes that were claimed inside it."""
        private_bytes, shared = self._private_bytes, set(self._shared)
        try:
            yield
        finally:
            with self._admission._lock:
                self._release(private_bytes, shared)

    def close(self) -> None:
        with self._admission._lock:
            self._closed = True
            self._set_choices(0)
            self._release(0, set())

    def _release(self, kept_bytes: int, kept: set[tuple[Hashable, int]]) -> None:
        admission, extra = self._admission, max(self._private_bytes - kept_bytes, 0)
        admission.bytes -= extra
        self._private_bytes -= extra
        for claim in self._shared - kept:
            self._shared_bytes -= claim[1]
            admission._holders[claim] -= 1
            if not admission._holders[claim]:
                del admission._holders[claim]
                admission.bytes -= claim[1]
        self._shared &= kept

    def _set_choices(self, count: int) -> None:
        self._admission.choices += count - self._choices
        self._choices = count
        if count:
            self._admission._reservations[self] = None
        else:
            self._admission._reservations.pop(self, None)

    def _check(self, size: int, new: int, is_claim: bool = True) -> None:
        admission, most = self._admission, self._admission._most_bytes
        too_large = _bytes_of(self) + size > most
        if not too_large and admission.bytes + new <= most:
            return
        limit = f"the limit of {most / MIB:g} MiB for queued bytes (--max-queued-mb)"
        if too_large or len(admission._reservations) <= 1:
            raise RequestError(
                f"the request's body, media, resized pixels and answer are above {limit}", status=413
            )
        is_within_its_share = admission._is_within_its_share(self, new, _bytes_of, most)
        if is_claim:
            fits = admission._make_room(self, new, _bytes_of, lambda: admission.bytes + new - most)
            fits = fits or (is_within_its_share and admission.bytes + new <= most * (1 + _HEADROOM))
        else:
            fits = is_within_its_share or any(other.is_stalled for other in admission._reservations)
        if not fits:
            raise Overloaded(f"open requests are at {limit}; try again")


def _bytes_of(reservation: Reservation) -> int:
    return reservation._private_bytes + reservation._shared_bytes
