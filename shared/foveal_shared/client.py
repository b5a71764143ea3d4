"""Whose request a task works for."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import NamedTuple


class Client(NamedTuple):
    owner: bytes = b""  # the hash of an API key
    request: Hashable = None


_NOBODY = Client()
# The tasks that a task starts inherit it.
current_client: ContextVar[Client] = ContextVar("client", default=_NOBODY)
