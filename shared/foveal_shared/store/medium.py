"""The interface to where entries are kept. A medium treats them as opaque bytes, and its calls block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from foveal_shared.store.entry import Body

OnUnfinished = Callable[[int], None]  # called with the number of writes that dead processes left behind


class Refused(Exception):
    """The medium works, but rejects this write. Any other exception means that it is unreachable."""


class ServerRecords(NamedTuple):
    """The heartbeats of the servers that share a medium. They are not entries, and are never evicted."""

    records: dict[str, bytes]
    was_written: bool  # the caller's own record was written
    is_new: bool  # the caller had no record before
    now: float  # on the medium's clock, which all the servers share
    # Redis's run id, which changes when it restarts. A restart may have rolled it back to a snapshot.
    run: str = ""
    first_run: str = ""  # the run id at the first heartbeat


class Medium(Protocol):
    """Safe for any number of threads and processes. It evicts the least recently used entries first."""

    def check(self) -> None:
        """Raise `ValueError` if the address is wrong, and any other exception if it is unreachable."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether each entry exists. Like a read, this counts as a use."""

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def write(self, key: bytes, header: bytes, body: Body, replaces: bool = False) -> None:
        """Write an entry atomically: a reader gets the old one or the new one, never a part.

        If it `replaces` another value, a power cut must not bring that one back unnoticed.
        """

    def heartbeat(self, server: str, record: bytes, expired: Sequence[str]) -> ServerRecords:
        """Write one server's record, delete those of the `expired` servers, and read all."""

    def delete(self, key: bytes) -> None: ...

    def close(self) -> None: ...
