"""What the pipeline asks of a backend, which is the local engines or a pool of remote workers."""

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
    prediction: tuple[int, ...] = ()
    is_background: bool = False


class TokenStream(ABC):
    """The tokens of one caller's choices. A choice is identified by its index."""

    def __init__(self, choices: int) -> None:
        self._inbox: asyncio.Queue[tuple[int, Token] | Exception] = asyncio.Queue()
        self._awaited = set(range(choices))  # the choices that the reader has not seen end

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Yield each token with its choice's index, until every choice has ended or been aborted."""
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
        """End the stream. The reader gets the error after the tokens that came before it."""
        self._inbox.put_nowait(error)
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Abort every choice."""

    @abstractmethod
    def _make_room(self) -> None:
        """Called whenever the reader has taken a token."""


class Backend(ABC):
    vocab_size: int  # set once it is ready
    takes_tenants = True  # it keeps tenants' caches apart, or the operator allows sharing
    takes_resized_images = True  # false if a remote worker gets files, and resizes them itself
    takes_drafts = False  # whether a choice's `prediction` is of any use
    least_max_tokens = 0  # a remote worker cannot prefill without drawing a token
    gives_raw_vectors = True  # a remote worker normalises them as its own settings say
    is_on_cpu = False  # set once it is ready; no remote worker names its device
    most_frame_rows: int | None = None  # set once it is ready, if a GPU cannot take the video budget
    _refusal: str | None = None  # why it has stopped

    @property
    @abstractmethod
    def max_model_len(self) -> int:
        """The shortest context, so that a stream fits every engine or remote worker that it may move to."""

    @abstractmethod
    def running(self) -> AbstractAsyncContextManager[None]:
        """Run the backend inside the block. On entry it may still be starting."""

    @abstractmethod
    async def ready(self) -> None:
        """Wait until it can take the first request. Raises `StartError`."""

    @abstractmethod
    async def lost(self) -> None:
        """Wait until it can never serve again, and raise the cause."""

    @abstractmethod
    def open(self, choices: Sequence[Choice], trace: Trace) -> AbstractAsyncContextManager[TokenStream]:
        """Start the choices, or raise `RequestError`. Leaving the block aborts those that are unfinished."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Fail the open requests and all later ones."""

    @abstractmethod
    def health(self) -> tuple[bool, dict[str, object]]:
        """Whether it can serve now, and the body of `/health`. That is public, so it has no host or path."""

    @abstractmethod
    async def measure(self) -> None:
        """Update its gauges for `/metrics`. This never waits long."""

    @property
    @abstractmethod
    def cache_mb(self) -> float:
        """The size of its caches, by which the media processor sizes its own."""

    def _refuse(self, reason: str, streams: Iterable[TokenStream]) -> None:
        self._refusal = self._refusal or reason
        for stream in streams:
            stream.fail(EngineError(self._refusal, 503))

    def _check_not_stopped(self) -> None:
        if self._refusal:
            raise EngineError(self._refusal, 503)
