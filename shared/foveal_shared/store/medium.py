"""Where entries lie. A medium knows nothing of their format, and its calls block."""

from collections.abc import Callable, Sequence
from typing import Protocol

from foveal_shared.store.entry import Body

OnUnfinished = Callable[[int], None]  # told how many writes a process that died has left behind


class Refused(Exception):
    """The medium works, but does not take this write. Any other error means that it cannot be reached."""


class Medium(Protocol):
    """Any number of threads and processes may use one at once. The least recently used entries go first."""

    def check(self) -> None:
        """Raises `ValueError` for a mistake in its address, and anything else if it cannot be reached."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Which are there. That counts as a use, as a read does."""

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def write(self, key: bytes, header: bytes, body: Body) -> None:
        """A reader gets the old entry or the new one, never a part."""

    def delete(self, key: bytes) -> None: ...

    def close(self) -> None: ...
