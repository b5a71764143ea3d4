"""What a cached text request costs beside the model's step: HTTP, the frontend, and the engine's socket.

The prompt is cached but for its last token. Its first token then takes one step over one token, as does
each later one. The overhead is the time to the first token, less the mean gap between the later ones.
"""

import socket
import time
from statistics import median

import httpx
import msgspec

from foveal.errors import BenchError

_ROUTE = "/v1/chat/completions"
_REQUESTS, _TOKENS = 60, 4
_MOST_PADDING = 64  # words, each a token; a KV block has fewer


def measure_overhead(url: str) -> float:
    """The overhead in seconds. The client is a bare, open socket, so that its own work does not count."""
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        body = msgspec.json.encode(_cached_chat(http) | {"max_tokens": _TOKENS, "stream": True})
        address = http.base_url.host, http.base_url.port
    request = b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (
        _ROUTE.encode(),
        len(body),
        body,
    )
    try:
        with socket.create_connection(address, timeout=60) as link:
            return median(_overhead_of(link, request) for _ in range(_REQUESTS))
    except OSError as error:
        raise BenchError(f"the connection failed: {error}") from error


def _overhead_of(link: socket.socket, request: bytes) -> float:
    reply, arrivals = b"", list[float]()
    sent = time.perf_counter()
    link.sendall(request)
    while not reply.endswith(b"\r\n0\r\n\r\n"):
        piece, now = link.recv(2**16), time.perf_counter()
        if not piece:
            raise BenchError(f"the server hung up after {reply[-500:]!r}")
        reply += piece
        arrivals += [now] * (reply.count(b'"delta"') - len(arrivals))
    if len(arrivals) != _TOKENS:
        raise BenchError(f"the answer is not {_TOKENS} tokens: {reply[-500:]!r}")
    return arrivals[0] - sent - (arrivals[-1] - arrivals[0]) / (_TOKENS - 1)


def _cached_chat(http: httpx.Client) -> dict[str, object]:
    """Find a chat that is cached except for its last token. Only whole blocks are, so the text is padded."""
    for padding in range(_MOST_PADDING):
        text = f"Write a long story about a lighthouse, and make it{' very' * padding} sad."
        messages = [{"role": "user", "content": text}]
        chat = {"messages": messages, "temperature": 0, "max_tokens": 1, "ignore_eos": True}
        usage = [http.post(_ROUTE, json=chat).raise_for_status().json()["usage"] for _ in range(2)][-1]
        if usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] == 1:
            return chat
    raise BenchError("the server caches no prefix")
