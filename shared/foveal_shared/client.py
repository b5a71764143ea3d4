"""The client that the current task is working for, which fair scheduling reads."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import NamedTuple


class Client(NamedTuple):
    owner: bytes = b""  # the hash of an API key
    request: Hashable = None


_NOBODY = Client()
# Child tasks inherit it.
current_client: ContextVar[Client] = ContextVar("client", default=_NOBODY)
