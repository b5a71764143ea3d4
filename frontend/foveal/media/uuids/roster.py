"""The servers that share a store tell each other which uuids they have just bound.

A store can lose a name, go back to an earlier one, or miss a write. So each server keeps a record there, and
writes it again twice a second from its own memory. While every record is fresh, no server knows of a later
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
_PATIENCE_SECONDS = 3  # for a record that is no longer fresh; after that its server is taken for gone
_KEPT_BEATS = 20  # for which a binding is announced
_POLL_SECONDS = 0.05


class _Record(Struct, frozen=True):
    beat: int
    written: float  # by the store's clock, and as it was sent: a frozen store carries it out much later
    run: str
    bound: dict[bytes, int]  # from a name's key to the time of its binding
    has_left: bool = False


class Roster:
    """`on_bound` hears of each binding that a peer announces, and `on_doubt` that some may be missed."""

    def __init__(
        self, store: Store, on_bound: Callable[[bytes, int], None], on_doubt: Callable[[], None]
    ) -> None:
        self.run = self.first_run = ""
        self._store, self._on_bound, self._on_doubt = store, on_bound, on_doubt
        self._id, self._beat = secrets.token_hex(16), 0
        self._bound: dict[bytes, tuple[int, int]] = {}  # its time, and the beat at which it was announced
        self._peers: dict[str, _Record] = {}
        self._awaited: dict[str, float] = {}  # since when; the empty id stands for servers that are not known
        self._gone: dict[str, int] = {}  # with the last beat, while their records are still there
        self._struck: list[str] = []
        self._has_met_peers = self._is_reached = self._was_signed = False
        self._clock_offset: float | None = None
        self._called_at = self._signed_at = -math.inf
        self._calling = asyncio.Lock()
        self._beating = asyncio.create_task(self._keep_beating())

    @property
    def is_alone(self) -> bool:
        return not self._peers

    def latest(self, key: bytes) -> int:
        """The time of the latest binding of this name that a peer announces."""
        return max((record.bound.get(key, 0) for record in self._peers.values()), default=0)

    async def announce(self, key: bytes, bound_at: int) -> None:
        """Returns once peers can read it, or can see that this server's record is not fresh."""
        self.keep_announcing(key, bound_at)
        if not await self._call() and self._peers:
            await asyncio.sleep(self._signed_at + _FRESH_SECONDS - time.monotonic())

    def keep_announcing(self, key: bytes, bound_at: int) -> None:
        self._bound[key] = bound_at, self._beat

    async def settle(self) -> bool:
        """Wait until every peer's record is fresh, or it is gone. False if the store is out of reach."""
        while await self._call() and self._awaited:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return self._is_reached

    async def leave(self) -> None:
        self._beating.cancel()
        await self._call(has_left=True)

    async def _keep_beating(self) -> None:
        while True:
            run = self.run
            if await self._call() and (run == self.run or await self._call()):  # a record must name the run
                self._beat += 1
                self._bound = {key: b for key, b in self._bound.items() if b[1] + _KEPT_BEATS > self._beat}
            await asyncio.sleep(_BEAT_SECONDS)

    async def _call(self, has_left: bool = False) -> bool:
        """Callers share a call that began after they came."""
        came = time.monotonic()
        async with self._calling:
            if has_left or self._called_at <= came:
                began = time.monotonic()
                written = time.time() if self._clock_offset is None else began + self._clock_offset
                bound = {key: bound_at for key, (bound_at, _) in self._bound.items()}
                record = msgspec.msgpack.encode(_Record(self._beat, written, self.run, bound, has_left))
                roll = await self._store.heartbeat(self._id, record, self._struck)
                if roll:
                    self._take(roll, began)
                else:
                    self._awaited.clear()
                self._is_reached, self._called_at = roll is not None, began
        return self._is_reached

    def _take(self, roll: ServerRecords, began: float) -> None:
        now = time.monotonic()
        was_away = self._called_at > -math.inf and not self._is_reached
        if was_away or (self._was_signed and (roll.run != self.run or roll.is_new)):
            self._awaited[""] = now
        if now - self._awaited.get("", now) > _FRESH_SECONDS:
            del self._awaited[""]
        self.run, self.first_run, self._clock_offset = roll.run, roll.first_run, roll.now - now
        self._was_signed, self._struck = roll.was_written, []
        if roll.was_written:
            self._signed_at = began
        elif self._has_met_peers:  # then they cannot write theirs either
            self._on_doubt()
        records = {}
        for server, data in roll.records.items():
            with contextlib.suppress(ValueError):
                records[server] = msgspec.msgpack.decode(data, type=_Record)
        self._gone = {server: beat for server, beat in self._gone.items() if server in records}
        for server in (records.keys() | self._peers.keys()) - {self._id}:
            self._check_on(server, records.get(server), roll, now)

    def _check_on(self, server: str, record: _Record | None, roll: ServerRecords, now: float) -> None:
        age = roll.now - record.written if record and record.run == roll.run else math.inf
        if record and record.beat <= self._gone.get(server, -1):
            self._struck += [server] * (age > _KEPT_BEATS * _BEAT_SECONDS)
            return
        if record:
            self._hear(server, record)
        if age < _FRESH_SECONDS and not (record and record.has_left):
            self._awaited.pop(server, None)
            return
        has_left = self._peers[server].has_left
        if has_left or now - self._awaited.setdefault(server, now) > _PATIENCE_SECONDS:
            self._awaited.pop(server, None)
            self._gone[server] = self._peers.pop(server).beat
            if not has_left:
                self._on_doubt()

    def _hear(self, server: str, record: _Record) -> None:
        before = self._peers.get(server)
        if before and (record.beat, record.written) < (before.beat, before.written):  # from a snapshot
            return
        self._peers[server], self._has_met_peers = record, True
        if record.beat - (before.beat if before else 0) >= _KEPT_BEATS:
            self._on_doubt()
        for key, bound_at in record.bound.items() - (before.bound.items() if before else ()):
            self._on_bound(key, bound_at)
