"""A streaming chat client that records when each part of an answer arrives.

It uses aiohttp, whose parser is native, because the client may share its cores with the server. httpx takes
about 2.5 times as much CPU time for each request and each token.
"""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from foveal.errors import BenchError
from foveal.tools.bench.terminal import without_login
from foveal.tools.events import EventSplitter

_TIMEOUT_SECONDS = 900.0

_decoder = msgspec.json.Decoder(dict[str, Any])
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
    def __init__(self, http: aiohttp.ClientSession, base: str, model: str) -> None:
        self.model = model
        self._http, self._base, self._url = http, base, f"{base}chat/completions"

    async def realtime(self) -> aiohttp.ClientWebSocketResponse | None:
        """Open `/v1/realtime`, if the server has it."""
        try:
            return await self._http.ws_connect(f"{self._base}realtime")
        except aiohttp.WSServerHandshakeError as error:
            if error.status in (403, 404):  # Starlette gives the first for a route that it does not have
                return None
            raise

    async def ask(
        self, parts: list[dict[str, object]], tokens: int = 1, timing: Timing | None = None, **fields: object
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
                **fields,
            }
        )
        return await self.send(body, timing or Timing())

    async def send(self, body: bytes, timing: Timing) -> Timing:
        timing.sent = time.perf_counter()
        headers = {"content-type": "application/json"}
        async with self._http.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
            if not response.ok:
                text = await response.text(errors="replace")
                raise BenchError(f"the server answered {response.status}: {text[:500]!r}")
            events = EventSplitter()
            async for chunk in response.content.iter_any():
                for data in events.feed(chunk):
                    _record_event(data, timing)
        if not timing.arrivals:
            raise BenchError("the server's answer was not a stream of tokens")
        timing.tokens = timing.tokens or len(timing.arrivals)
        return timing


def _record_event(data: bytes, timing: Timing) -> None:
    if data == b"[DONE]":
        timing.ending = timing.ending or "done"
        return
    try:
        event = _decoder.decode(data)
    except ValueError as error:
        raise BenchError(f"the stream has an event that is no JSON object: {data[:500]!r}") from error
    if event.get("error"):
        raise BenchError(f"the stream ended with an error: {event['error']!r}")
    try:
        if usage := event.get("usage"):
            timing.usage, timing.tokens = usage, int(usage.get("completion_tokens") or 0)
        for choice in () if event.get("keep_alive") else event.get("choices") or ():
            delta, ending = choice.get("delta") or {}, choice.get("finish_reason")
            has_output = any(map(delta.get, _OUTPUT))
            # Some servers announce the role before they have computed anything. That is not a token.
            if has_output or ending or (delta and "role" not in delta):
                timing.arrivals.append(time.perf_counter())
                timing.ending, timing.ends_empty = ending or timing.ending, bool(ending) and not has_output
    except (AttributeError, TypeError, ValueError) as error:
        raise BenchError(f"the stream has an event that is no chat chunk: {data[:500]!r}") from error


def cause(error: Exception) -> str:
    """Say in one line why a request failed."""
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "it hung up before its answer was whole"
    if isinstance(error, aiohttp.ClientResponseError) and error.__cause__:  # the parser's error
        return f"its answer is not HTTP: {' '.join(error.message.split())}"
    return str(error).partition("\n")[0] or type(error).__name__


@asynccontextmanager
async def connect(endpoint: Endpoint, timeout_s: float = _TIMEOUT_SECONDS) -> AsyncIterator[Client]:
    base, key = endpoint.base, endpoint.api_key
    headers = {"authorization": f"Bearer {key}"} if key and "@" not in urlsplit(base).netloc else {}
    # No connection is reused, since the server may close an idle one and so fail the next request.
    # Their number has no limit, which would hold requests back from a busy server.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s)
    try:
        async with aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=timeout, proxy=_proxy_for(base)
        ) as http:
            yield Client(http, base, endpoint.model or await _first_model(http, base))
    except aiohttp.ClientError as error:
        raise BenchError(without_login(f"cannot use the server at {endpoint.url}: {cause(error)}")) from error


def _proxy_for(url: str) -> str | None:
    """The environment's proxy. aiohttp's `trust_env` would look it up again for every request."""
    parts, proxies = urlsplit(url), getproxies()
    if parts.hostname in (None, "127.0.0.1", "localhost", "::1") or proxy_bypass(str(parts.hostname)):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def _first_model(http: aiohttp.ClientSession, base: str) -> str:
    async with http.get(f"{base}models", allow_redirects=False, raise_for_status=True) as response:
        try:
            return str((await response.json(content_type=None))["data"][0]["id"])
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError("the server lists no model; name one with --model") from error
