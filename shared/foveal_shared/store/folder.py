"""A store in a folder, with one file for each entry. A file's modification time is its last use.

An entry's shard is the first byte of its key. Eviction takes the oldest entries of a few random shards, which
are a fair sample because keys are hashes. Scanning the whole store would block writers for seconds.
"""

import contextlib
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from foveal_shared.store.entry import Body
from foveal_shared.store.ledger import POLL_SECONDS, SHARDS, locked_counts, open_privately, try_to_lock
from foveal_shared.store.medium import OnUnfinished, Refused, ServerRecords

_PAGE_BYTES = 4096  # a file's size is rounded up to whole pages
_SAMPLE_ENTRIES = 1024
_HEARTBEAT_TRIES = 3
_EXTRA_EVICTION = 0.1  # the share of a sample that is evicted beyond the need, to sample less often
# Files with other names are never counted or deleted, since the folder may hold other things too.
_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{32}\.draft")


class _File(NamedTuple):
    used: int
    disk_bytes: int
    shard: int
    path: str


class Folder:
    def __init__(self, root: str, max_bytes: int, on_unfinished: OnUnfinished) -> None:
        self._root, self._max_bytes, self._on_unfinished = Path(root), max_bytes, on_unfinished
        self._entries, self._drafts = self._root / "entries", self._root / "drafts"

    def check(self) -> None:
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"it cannot be made a folder: {error.strerror}") from error
        with contextlib.suppress(OSError, Refused), self._ledger():  # a read-only folder can still be read
            self._sweep()

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def write(self, key: bytes, header: bytes, body: Body, replaces: bool = False) -> None:
        """Write an entry. The file needs no `fsync`: if a power cut damages it, its checksum fails."""
        path = self._path(key)
        with _refusing(), self._draft(key[0], len(header) + len(body)) as file:
            file.write(header)
            file.write(body)
            file.flush()
            for folder in (self._entries, path.parent):
                folder.mkdir(0o700, exist_ok=True)
            os.replace(file.name, path)
        if replaces:
            descriptor = os.open(path.parent, os.O_RDONLY)
            with _refusing(), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor)
                os.fsync(descriptor)

    def heartbeat(self, server: str, record: bytes, expired: Sequence[str]) -> ServerRecords:
        """The write is tried again, since it fails if the folder is emptied meanwhile, which is no outage."""
        path = self._root / "servers" / server
        for _ in range(_HEARTBEAT_TRIES):
            with contextlib.suppress(OSError):
                is_new = self._write_record(path, record, expired)
                return ServerRecords(_records_beside(path), True, is_new, time.time())
        return ServerRecords(_records_beside(path), False, not os.path.exists(path), time.time())

    def delete(self, key: bytes) -> None:
        with _refusing():
            self._path(key).unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _write_record(self, path: Path, record: bytes, expired: Sequence[str]) -> bool:
        """Return whether the server had no record."""
        for other in expired:
            path.with_name(other).unlink(missing_ok=True)
        for folder in (self._root, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        (draft := path.with_suffix(".new")).write_bytes(record)
        is_new = not path.exists()
        draft.replace(path)
        return is_new

    def _path(self, key: bytes) -> Path:
        return self._entries / key[:1].hex() / key.hex()

    @contextlib.contextmanager
    def _draft(self, shard: int, size: int) -> Iterator[BinaryIO]:
        """Reserve space and open a temporary file, which stays locked for as long as its writer lives."""
        path, disk_bytes = self._drafts / f"{shard:02x}{secrets.token_hex(15)}.draft", _in_pages(size)
        if disk_bytes > self._max_bytes:
            raise Refused(f"an entry of {size} bytes is above --store-max-gb")
        with contextlib.ExitStack() as stack:
            while True:
                with self._ledger() as counts:
                    self._sweep()
                    if self._make_room(counts, self._max_bytes - disk_bytes):
                        counts[shard] += disk_bytes
                        file = stack.enter_context(open(path, "xb", opener=open_privately))
                        stack.callback(path.unlink, missing_ok=True)
                        fcntl.flock(file, fcntl.LOCK_EX)
                        file.truncate(size)
                        break
                time.sleep(2 * POLL_SECONDS)  # other writers get their turn
            yield file

    def _ledger(self) -> contextlib.AbstractContextManager[list[int]]:
        for folder in (self._root, self._drafts):  # they may have been deleted since the last call
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return locked_counts(self._root / "foveal.ledger", lambda shard: self._scan(shard)[0])

    def _make_room(self, counts: list[int], max_bytes: int) -> bool:
        """Evict from at most one sample, and return whether the counts are now within `max_bytes`."""
        if sum(counts) <= max_bytes:
            return True
        fullest = max(SHARDS, key=counts.__getitem__)  # rewriting a uuid's entry inflates its shard's count
        counts[fullest], _ = self._scan(fullest)
        sample: list[_File] = []
        for shard in filter(counts.__getitem__, secrets.SystemRandom().sample(SHARDS, len(SHARDS))):
            counts[shard], entries = self._scan(shard)
            if len(sample := sample + entries) >= _SAMPLE_ENTRIES:
                break
        if (excess := sum(counts) - max_bytes) <= 0:
            return True
        if not sample:
            raise Refused("the writes in progress fill --store-max-gb")
        excess += int(_EXTRA_EVICTION * sum(entry.disk_bytes for entry in sample))
        for entry in sorted(sample)[: max(len(sample), _SAMPLE_ENTRIES) // 4]:
            if excess > 0:
                Path(entry.path).unlink(missing_ok=True)
                counts[entry.shard] -= entry.disk_bytes
                excess -= entry.disk_bytes
        return sum(counts) <= max_bytes

    def _scan(self, shard: int) -> tuple[int, list[_File]]:
        """Return a shard's bytes and its entries. Drafts are listed first, since they become entries."""
        drafts = [draft for draft in _files(self._drafts, _DRAFT) if draft.shard == shard]
        entries = [file for file in _files(self._entries / f"{shard:02x}", _ENTRY) if file.shard == shard]
        return sum(file.disk_bytes for file in drafts + entries), entries

    def _sweep(self) -> None:
        """Delete the drafts of writers that have died."""
        swept = 0
        for draft in _files(self._drafts, _DRAFT):
            with contextlib.suppress(FileNotFoundError), open(draft.path, "r+b") as file:
                if try_to_lock(file.fileno()):
                    os.unlink(draft.path)
                    swept += 1
        if swept:
            self._on_unfinished(swept)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(error.strerror or repr(error)) from error


def _records_beside(path: Path) -> dict[str, bytes]:
    records = {}
    for other in path.parent.glob("[0-9a-f]" * len(path.name)):
        with contextlib.suppress(FileNotFoundError):
            records[other.name] = other.read_bytes()
    return records


def _files(folder: Path, name: re.Pattern[str]) -> Iterator[_File]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for file in listing:
            with contextlib.suppress(FileNotFoundError):
                if name.fullmatch(file.name):
                    stat = file.stat()
                    yield _File(stat.st_mtime_ns, _in_pages(stat.st_size), int(file.name[:2], 16), file.path)


def _in_pages(size: int) -> int:
    return size + -size % _PAGE_BYTES


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except OSError:  # absent, or read-only
        return os.path.isfile(path)
    return True


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes() if _touch(path) else None
    return None
