"""A streaming chat client that records when each part of an answer arrives."""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from foveal.errors import BenchError
from foveal.tools.bench import loopback
from foveal.tools.bench.terminal import without_login

_TIMEOUT_SECONDS = 900.0

_events = msgspec.json.Decoder(dict[str, Any])
_OUTPUT = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None
    api_key: str | None = None

    @property
    def base(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        return url.rstrip("/").removesuffix("/v1") + "/v1/"


def new_salts(endpoints: Mapping[str, Endpoint]) -> dict[str, int]:
    """Draw the random number that makes each server's requests new to its caches.

    All servers get the same salt, and so the same requests, unless a URL is listed twice. `--seed` does not
    set it, or a second run would hit the caches.
    """
    first, visits, salts = secrets.randbits(64), Counter[str](), {}
    for name, endpoint in endpoints.items():
        salts[name] = first + visits[endpoint.base]
        visits[endpoint.base] += 1
    return salts


@dataclass
class Timing:
    """The times and counts of one answer, filled in while it streams."""

    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    usage: dict[str, Any] = field(default_factory=dict)
    ending: str | None = None  # the finish reason, or "done" if the stream has only `[DONE]`
    ends_empty: bool = False  # the last arrival has a finish reason and no output

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self.model = model
        self._http = http

    async def ask(
        self, parts: list[dict[str, object]], tokens: int = 1, timing: Timing | None = None
    ) -> Timing:
        """Ask for a greedy answer of exactly `tokens` tokens. Encoding the body is not timed."""
        body = msgspec.json.encode(
            {
                "model": self.model,
                "messages": [{"role": "user", "content": parts}],
                "temperature": 0,
                "max_tokens": tokens,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )
        return await self.send(body, timing or Timing())

    async def send(self, body: bytes, timing: Timing) -> Timing:
        timing.sent = time.perf_counter()
        headers = {"content-type": "application/json"}
        async with self._http.stream("POST", "chat/completions", content=body, headers=headers) as response:
            if response.is_error:
                await response.aread()
                raise BenchError(f"the server answered {response.status_code}: {response.text[:500]!r}")
            rest = b""
            async for piece in response.aiter_bytes():
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        _record_event(line[5:].strip(), timing)
        if not timing.arrivals:
            raise BenchError("the server's answer was not a stream of tokens")
        timing.tokens = timing.tokens or len(timing.arrivals)
        return timing


def _record_event(data: bytes, timing: Timing) -> None:
    if data == b"[DONE]":
        timing.ending = timing.ending or "done"
        return
    try:
        event = _events.decode(data)
    except ValueError as error:
        raise BenchError(f"the stream has an event that is no JSON object: {data[:500]!r}") from error
    if event.get("error"):
        raise BenchError(f"the stream ended with an error: {event['error']!r}")
    try:
        if usage := event.get("usage"):
            timing.usage, timing.tokens = usage, int(usage.get("completion_tokens") or 0)
        for choice in event.get("choices") or ():
            delta, ending = choice.get("delta") or {}, choice.get("finish_reason")
            has_output = any(map(delta.get, _OUTPUT))
            # Some servers announce the role before they have computed anything. That is not a token.
            if has_output or ending or (delta and "role" not in delta):
                timing.arrivals.append(time.perf_counter())
                timing.ending, timing.ends_empty = ending or timing.ending, bool(ending) and not has_output
    except (AttributeError, TypeError, ValueError) as error:
        raise BenchError(f"the stream has an event that is no chat chunk: {data[:500]!r}") from error


def cause(error: Exception) -> str:
    """An error's first line (the second may be a link), or its type if it has no message."""
    return str(error).partition("\n")[0] or type(error).__name__


@asynccontextmanager
async def connect(endpoint: Endpoint, timeout_s: float = _TIMEOUT_SECONDS) -> AsyncIterator[Client]:
    headers = {"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    # No connection is kept: one that the server closes while idle would fail the next request.
    # None is waited for either, which would hold a request back from a busy server.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    mounts = dict.fromkeys(loopback.PATTERNS, loopback.LoopbackTransport())
    try:
        async with httpx.AsyncClient(
            base_url=endpoint.base, headers=headers, timeout=timeout_s, limits=limits, mounts=mounts
        ) as http:
            yield Client(http, endpoint.model or await _first_model(http))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BenchError(without_login(f"cannot use the server at {endpoint.url}: {cause(error)}")) from error


async def _first_model(http: httpx.AsyncClient) -> str:
    response = (await http.get("models")).raise_for_status()
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError("the server lists no model; name one with --model") from error
