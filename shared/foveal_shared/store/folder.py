"""A store in a folder: one file an entry, whose modification time is that of its last use.

An entry's shard is the first byte of its key. Keys are hashes, so a few shards are a fair sample of all, and
eviction takes the oldest entries of such a sample. A walk over a whole store would hold writers for seconds.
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

_PAGE_BYTES = 4096  # a file takes whole ones
_SAMPLE_ENTRIES = 1024
_SPARE_SHARE = 0.1  # of a sample's bytes; so much more is evicted than is needed, so that samples are rare
# Nothing of another name is counted or deleted: the folder may hold other things too.
_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{32}\.draft")


class _File(NamedTuple):
    used: int
    room: int
    shard: int
    path: str


class Folder:
    def __init__(self, root: str, most_bytes: int, on_unfinished: OnUnfinished) -> None:
        self._root, self._most_bytes, self._on_unfinished = Path(root), most_bytes, on_unfinished
        self._entries, self._drafts = self._root / "entries", self._root / "drafts"

    def check(self) -> None:
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"it cannot be made a folder: {error.strerror}") from error
        with contextlib.suppress(OSError, Refused), self._ledger():  # one that is read-only still serves
            self._sweep()

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def write(self, key: bytes, header: bytes, body: Body, replaces: bool = False) -> None:
        """The file needs no `fsync`: an entry that a power cut has damaged fails its checksum."""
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

    def heartbeat(self, server: str, record: bytes, struck: Sequence[str]) -> ServerRecords:
        folder = self._root / "servers"
        was_written, is_new = False, not os.path.exists(folder / server)
        with contextlib.suppress(OSError):  # read-only or full
            for other in struck:
                (folder / other).unlink(missing_ok=True)
            for own in (self._root, folder):
                own.mkdir(0o700, parents=True, exist_ok=True)
            (draft := folder / f"{server}.new").write_bytes(record)
            draft.replace(folder / server)
            was_written = True
        records = {}
        for path in folder.glob("[0-9a-f]" * len(server)):
            with contextlib.suppress(FileNotFoundError):
                records[path.name] = path.read_bytes()
        return ServerRecords(records, was_written, is_new, time.time())

    def delete(self, key: bytes) -> None:
        with _refusing():
            self._path(key).unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _path(self, key: bytes) -> Path:
        return self._entries / key[:1].hex() / key.hex()

    @contextlib.contextmanager
    def _draft(self, shard: int, size: int) -> Iterator[BinaryIO]:
        """A file with its room booked. It is locked for as long as its writer lives."""
        path, room = self._drafts / f"{shard:02x}{secrets.token_hex(15)}.draft", _in_pages(size)
        if room > self._most_bytes:
            raise Refused(f"an entry of {size} bytes is above --store-max-gb")
        with contextlib.ExitStack() as stack:
            while True:
                with self._ledger() as counts:
                    self._sweep()
                    if self._make_room(counts, self._most_bytes - room):
                        counts[shard] += room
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
        return locked_counts(self._root / "foveal.ledger", lambda shard: self._look_at(shard)[0])

    def _make_room(self, counts: list[int], most_bytes: int) -> bool:
        """Whether the counts are within `most_bytes`, after one sample at most."""
        if sum(counts) <= most_bytes:
            return True
        fullest = max(SHARDS, key=counts.__getitem__)  # a name that is rebound often inflates its count
        counts[fullest], _ = self._look_at(fullest)
        sample: list[_File] = []
        for shard in filter(counts.__getitem__, secrets.SystemRandom().sample(SHARDS, len(SHARDS))):
            counts[shard], entries = self._look_at(shard)
            if len(sample := sample + entries) >= _SAMPLE_ENTRIES:
                break
        if (excess := sum(counts) - most_bytes) <= 0:
            return True
        if not sample:
            raise Refused("the writes in progress fill --store-max-gb")
        excess += int(_SPARE_SHARE * sum(entry.room for entry in sample))
        for entry in sorted(sample)[: max(len(sample), _SAMPLE_ENTRIES) // 4]:
            if excess > 0:
                Path(entry.path).unlink(missing_ok=True)
                counts[entry.shard] -= entry.room
                excess -= entry.room
        return sum(counts) <= most_bytes

    def _look_at(self, shard: int) -> tuple[int, list[_File]]:
        """Its bytes and its entries. Drafts are counted first, since they turn into entries."""
        drafts = [draft for draft in _files(self._drafts, _DRAFT) if draft.shard == shard]
        entries = [own for own in _files(self._entries / f"{shard:02x}", _ENTRY) if own.shard == shard]
        return sum(file.room for file in drafts + entries), entries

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
