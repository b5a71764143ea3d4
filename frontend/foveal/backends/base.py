"""What the pipeline asks of a backend: the local engines, or workers of other engines."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager

from msgspec import Struct

from foveal.errors import EngineError
from foveal.inputs.prompt import PreparedPrompt
from foveal.runtime.trace import Trace
from foveal_shared.messages import Token
from foveal_shared.sampling import SamplingParams

MAX_UNREAD = 1024  # tokens that a stream holds for a slow reader


class Choice(Struct, frozen=True):
    """One of a prompt's `n` answers. To an engine it is a request of its own."""

    prompt: PreparedPrompt
    sampling: SamplingParams
    number: int


class TokenStream(ABC):
    """The tokens of one caller's choices, which are known by their index."""

    def __init__(self, choices: int) -> None:
        self._inbox: asyncio.Queue[tuple[int, Token] | Exception] = asyncio.Queue()
        self._awaited = set(range(choices))  # by the reader

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Each token with its choice's index, until every choice has ended or been aborted."""
        while self._awaited:
            entry = await self._inbox.get()
            if isinstance(entry, Exception):
                raise entry
            self._make_room()
            index, token = entry
            if index in self._awaited:
                if token.finish_reason:
                    self._awaited.remove(index)
                yield entry

    def abort(self, index: int) -> None:
        self._awaited.discard(index)

    def fail(self, error: Exception) -> None:
        """The reader gets the error after the tokens that came before it."""
        self._inbox.put_nowait(error)
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Abort every choice."""

    @abstractmethod
    def _make_room(self) -> None:
        """The reader has taken a token."""


class Backend(ABC):
    vocab_size: int  # once it is ready
    takes_tenants = True  # it keeps their caches apart, or the operator has let them share
    _refusal: str | None = None  # why it has stopped

    @property
    @abstractmethod
    def max_model_len(self) -> int:
        """The shortest, so that a stream fits every engine or worker that it may move to."""

    @abstractmethod
    def running(self) -> AbstractAsyncContextManager[None]:
        """It still starts on entry."""

    @abstractmethod
    async def ready(self) -> None:
        """Await it before the first request. Raises `StartError`."""

    @abstractmethod
    async def lost(self) -> None:
        """Waits for as long as it may serve."""

    @abstractmethod
    def open(self, choices: Sequence[Choice], trace: Trace) -> AbstractAsyncContextManager[TokenStream]:
        """What it cannot run is a `RequestError` on entry. Leaving the block aborts what is unfinished."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Fail the open requests and all later ones."""

    @abstractmethod
    def health(self) -> tuple[bool, dict[str, object]]:
        """Whether it can serve now, and the body of `/health`."""

    @abstractmethod
    async def measure(self) -> None:
        """Bring its gauges up to date, for `/metrics`. It never waits long."""

    @property
    @abstractmethod
    def cache_mb(self) -> float:
        """The size of the caches that the keys of pictures' pieces can name."""

    def _refuse(self, reason: str, streams: Iterable[TokenStream]) -> None:
        self._refusal = self._refusal or reason
        for stream in streams:
            stream.fail(EngineError(self._refusal, 503))

    def _check_not_stopped(self) -> None:
        if self._refusal:
            raise EngineError(self._refusal, 503)
