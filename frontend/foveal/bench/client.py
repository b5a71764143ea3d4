"""A streaming chat client that notes when each piece of an answer arrives."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from foveal.bench import loopback
from foveal.errors import BenchError

_events = msgspec.json.Decoder(dict[str, Any])


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None


@dataclass
class Timing:
    """Filled in while the answer streams."""

    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    usage: dict[str, Any] = field(default_factory=dict)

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
        """Greedy, and exactly `tokens` long. The clock starts once the body is encoded."""
        timing = timing or Timing()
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
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _note(line[5:], timing)
        if not timing.arrivals:
            raise BenchError("the server's answer was not a stream of tokens")
        timing.tokens = timing.tokens or len(timing.arrivals)
        return timing


def _note(data: bytes, timing: Timing) -> None:
    try:
        event = _events.decode(data)
    except ValueError as error:
        raise BenchError(f"the stream has an event that is no JSON object: {data[:500]!r}") from error
    if "error" in event:
        raise BenchError(f"the stream ended with an error: {event['error']!r}")
    if event.get("usage"):
        timing.usage, timing.tokens = event["usage"], event["usage"]["completion_tokens"]
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        # Some servers announce the role before they have computed anything. That is not a token.
        if delta.get("content") or choice.get("finish_reason") or "role" not in delta:
            timing.arrivals.append(time.perf_counter())


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    url = target.url if "://" in target.url else f"http://{target.url}"
    base = url.rstrip("/").removesuffix("/v1") + "/v1/"
    headers = {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    # No connection is kept: one that the server closes while idle would fail the next request.
    limits = httpx.Limits(max_keepalive_connections=0)
    mounts = dict.fromkeys(loopback.PATTERNS, loopback.LoopbackTransport())
    try:
        async with httpx.AsyncClient(
            base_url=base, headers=headers, timeout=900, limits=limits, mounts=mounts
        ) as http:
            yield Client(http, target.model or await _first_model(http))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = str(error) or type(error).__name__  # a timeout has no message
        raise BenchError(f"cannot use the server at {target.url}: {reason}") from error


async def _first_model(http: httpx.AsyncClient) -> str:
    response = (await http.get("models")).raise_for_status()
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError("the server lists no model; name one with --model") from error
