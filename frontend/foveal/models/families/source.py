"""Where a family finds its checkpoint."""

from msgspec import Struct


class Source(Struct, frozen=True):
    folder: str
    trust_remote_code: bool = False  # whether the code that comes with it may run
