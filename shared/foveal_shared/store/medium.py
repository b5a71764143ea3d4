"""Where entries lie. A medium knows nothing of their format, and its calls block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from foveal_shared.store.entry import Body

OnUnfinished = Callable[[int], None]  # told how many writes a process that died has left behind


class Refused(Exception):
    """The medium works, but does not take this write. Any other error means that it cannot be reached."""


class ServerRecords(NamedTuple):
    """The records that a medium's servers keep of themselves. They are no entries, and are not evicted."""

    records: dict[str, bytes]
    was_written: bool  # the caller's own record was written
    is_new: bool  # and it was not there before
    now: float  # by the one clock that all of them can read
    # A Redis that starts again may have gone back to a snapshot, so each of its starts has a name.
    run: str = ""
    first_run: str = ""  # in which a roll was first called


class Medium(Protocol):
    """Any number of threads and processes may use one at once. The least recently used entries go first."""

    def check(self) -> None:
        """Raises `ValueError` for a mistake in its address, and anything else if it cannot be reached."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Which are there. That counts as a use, as a read does."""

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def write(self, key: bytes, header: bytes, body: Body, replaces: bool = False) -> None:
        """A reader gets the old entry or the new one, never a part.

        If it `replaces` another value, a power cut must not bring that one back unnoticed.
        """

    def heartbeat(self, server: str, record: bytes, struck: Sequence[str]) -> ServerRecords:
        """Write one server's record, delete those of the `struck`, and read all."""

    def delete(self, key: bytes) -> None: ...

    def close(self) -> None: ...
