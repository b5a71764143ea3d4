"""The servers that share a store tell each other which uuids they have just bound.

A store can lose a binding, go back to an earlier one, or miss a write. So each server keeps a record there,
and rewrites it twice a second from its memory. While every record is fresh, no server knows of a later
binding than those that the records announce. docs/store.md specifies them.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from foveal_shared.store import Store
from foveal_shared.store.medium import ServerRecords

_BEAT_SECONDS = 0.5
_FRESH_SECONDS = 1.5  # longer than a server takes to notice that the store is back, and to write its record
_PATIENCE_SECONDS = 3  # for a record that is no longer fresh; after that its server counts as gone
_KEPT_BEATS = 20  # a binding is announced for this many heartbeats
_POLL_SECONDS = 0.05


class _Record(Struct, frozen=True):
    beat: int
    written: float  # when it was sent, by the store's clock; a frozen store writes it much later
    run: str
    bound: dict[bytes, int]  # from a uuid's key to the time of its binding
    has_left: bool = False


class Peers:
    """`on_bound` gets each binding that a peer announces. `on_missed` is called if some may be missed."""

    def __init__(
        self, store: Store, on_bound: Callable[[bytes, int], None], on_missed: Callable[[], None]
    ) -> None:
        self.run = self.first_run = ""
        self._store, self._on_bound, self._on_missed = store, on_bound, on_missed
        self._id, self._beat = secrets.token_hex(16), 0
        self._bound: dict[bytes, tuple[int, int]] = {}  # its time, and the beat at which it was announced
        self._records: dict[str, _Record] = {}
        self._awaited: dict[str, float] = {}  # since when each is stale; "" stands for unknown servers
        self._gone: dict[str, int] = {}  # with the last beat, while their records are still there
        self._expired: list[str] = []
        self._has_met_peers = self._is_reached = self._was_written = False
        self._clock_offset: float | None = None
        self._exchanged_at = self._written_at = self._announced_at = -math.inf
        self._exchanging = asyncio.Lock()
        self._beating = asyncio.create_task(self._keep_beating())

    @property
    def is_alone(self) -> bool:
        return not self._records

    def latest(self, key: bytes) -> int:
        """The time of the latest binding of this uuid that a peer announces."""
        return max((record.bound.get(key, 0) for record in self._records.values()), default=0)

    async def announce(self, key: bytes, bound_at: int) -> None:
        """Announce a binding, and wait until peers can read it or can see that this record is stale."""
        self.keep_announcing(key, bound_at)
        if not await self._exchange() and self._records:
            await asyncio.sleep(self._written_at + _FRESH_SECONDS - time.monotonic())

    def keep_announcing(self, key: bytes, bound_at: int) -> None:
        self._bound[key], self._announced_at = (bound_at, self._beat), time.monotonic()

    async def wait_until_fresh(self) -> bool:
        """Wait until every peer's record is fresh, or it is gone. False if the store is out of reach."""
        while await self._exchange() and self._awaited:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return self._is_reached

    async def leave(self) -> None:
        """Peers get time to read the last binding, since nobody would write it again if the store lost it."""
        if self._records:
            await asyncio.sleep(max(self._announced_at + _FRESH_SECONDS - time.monotonic(), 0))
        self._beating.cancel()
        await self._exchange(has_left=True)

    async def _keep_beating(self) -> None:
        while True:
            run = self.run
            # A record must name the store's run, so it is written again if that has changed.
            if await self._exchange() and (run == self.run or await self._exchange()):
                self._beat += 1
                self._bound = {key: b for key, b in self._bound.items() if b[1] + _KEPT_BEATS > self._beat}
            await asyncio.sleep(_BEAT_SECONDS)

    async def _exchange(self, has_left: bool = False) -> bool:
        """Write this server's record and read all. Callers share an exchange that began after they came."""
        came = time.monotonic()
        async with self._exchanging:
            if has_left or self._exchanged_at <= came:
                began = time.monotonic()
                written = time.time() if self._clock_offset is None else began + self._clock_offset
                bound = {key: bound_at for key, (bound_at, _) in self._bound.items()}
                record = msgspec.msgpack.encode(_Record(self._beat, written, self.run, bound, has_left))
                reply = await self._store.heartbeat(self._id, record, self._expired)
                if reply:
                    self._take(reply, began)
                else:
                    self._awaited.clear()
                self._is_reached, self._exchanged_at = reply is not None, began
        return self._is_reached

    def _take(self, reply: ServerRecords, began: float) -> None:
        now = time.monotonic()
        was_away = self._exchanged_at > -math.inf and not self._is_reached
        if was_away or (self._was_written and (reply.run != self.run or reply.is_new)):
            self._awaited[""] = now
        if now - self._awaited.get("", now) > _FRESH_SECONDS:
            del self._awaited[""]
        self.run, self.first_run, self._clock_offset = reply.run, reply.first_run, reply.now - now
        self._was_written, self._expired = reply.was_written, []
        if reply.was_written:
            self._written_at = began
        elif self._has_met_peers:  # then they cannot write theirs either
            self._on_missed()
        records = {}
        for server, data in reply.records.items():
            with contextlib.suppress(ValueError):
                records[server] = msgspec.msgpack.decode(data, type=_Record)
        self._gone = {server: beat for server, beat in self._gone.items() if server in records}
        for server in (records.keys() | self._records.keys()) - {self._id}:
            self._check_on(server, records.get(server), reply, now)

    def _check_on(self, server: str, record: _Record | None, reply: ServerRecords, now: float) -> None:
        age = reply.now - record.written if record and record.run == reply.run else math.inf
        if record and record.beat <= self._gone.get(server, -1):
            if age > _KEPT_BEATS * _BEAT_SECONDS:
                self._expired.append(server)
            return
        if record:
            self._on_peer_record(server, record)
        if age < _FRESH_SECONDS and not (record and record.has_left):
            self._awaited.pop(server, None)
            return
        has_left = self._records[server].has_left
        if has_left or now - self._awaited.setdefault(server, now) > _PATIENCE_SECONDS:
            self._awaited.pop(server, None)
            self._gone[server] = self._records.pop(server).beat
            if not has_left:
                self._on_missed()

    def _on_peer_record(self, server: str, record: _Record) -> None:
        before = self._records.get(server)
        if before and (record.beat, record.written) < (before.beat, before.written):  # from a snapshot
            return
        self._records[server], self._has_met_peers = record, True
        if record.beat - (before.beat if before else 0) >= _KEPT_BEATS:
            self._on_missed()
        for key, bound_at in record.bound.items() - (before.bound.items() if before else ()):
            self._on_bound(key, bound_at)
