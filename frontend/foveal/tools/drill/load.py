"""Streams that repeat the same questions, and compare each answer with the one from before any fault."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from foveal.errors import BenchError
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.tools.events import EventSplitter

Body = dict[str, Any]
Answer = list[tuple[list[int], str]]  # each event's token ids and text


class Lost(BenchError):
    """A request got an error, or no whole answer."""


@dataclass
class Tally:
    answers: int = 0
    changed: int = 0
    lost: list[str] = field(default_factory=list)  # the reasons
    longest_pause: float = 0.0  # before any one token, in seconds


async def ask(
    http: httpx.AsyncClient, body: Body, timeout_s: float, on_token: Callable[[], None] = lambda: None
) -> Answer:
    """Stream one answer. The timeout is for each token, since keep-alives defeat a read timeout."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = body | {"stream": True, "ignore_eos": True, "return_token_ids": True}
    answer: Answer = []
    events = EventSplitter()
    try:
        async with asyncio.timeout(timeout_s) as deadline, http.stream("POST", route, json=body) as response:
            if response.is_error:
                raise Lost(f"{response.status_code} {(await response.aread()).decode()}")
            async for chunk in response.aiter_bytes():
                for data in events.feed(chunk):
                    if data == b"[DONE]":
                        return answer
                    if "keep_alive" not in (event := msgspec.json.decode(data)):
                        answer.append(_read_event(event))
                        deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
                        on_token()
    except TimeoutError:
        raise Lost(f"no token came for {timeout_s:g} s") from None
    except httpx.HTTPError as error:
        raise Lost(f"the connection failed: {error!r}") from error
    raise Lost("the stream was cut off")


def _read_event(event: Body) -> tuple[list[int], str]:
    if "error" in event:
        raise Lost(event["error"]["message"])
    (choice,) = event["choices"]
    return choice["token_ids"], choice["delta"]["content"] if "delta" in choice else choice["text"]


class Load:
    def __init__(self, http: httpx.AsyncClient, bodies: Sequence[Body], timeout_s: float) -> None:
        self._http, self._bodies, self._timeout_s = http, bodies, timeout_s
        self._expected: list[Answer] = []
        self._moved = [asyncio.Event() for _ in bodies]

    async def learn_the_answers(self) -> None:
        self._expected = await gather_in_order(
            ask(self._http, body, self._timeout_s) for body in self._bodies
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Tally]:
        """Run the streams during the block. On exit, wait for open answers, which completes the tally."""
        tally, stop = Tally(), asyncio.Event()
        tasks = [asyncio.create_task(self._repeat(n, tally, stop)) for n in range(len(self._bodies))]
        try:
            yield tally
            stop.set()
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                abandon(task)

    async def advance(self) -> None:
        """Wait until every stream has had another token, or has been lost."""
        for moved in self._moved:
            moved.clear()
        for moved in self._moved:
            await moved.wait()

    async def _repeat(self, number: int, tally: Tally, stop: asyncio.Event) -> None:
        last: float | None = None

        def on_token() -> None:
            nonlocal last
            now = time.perf_counter()
            tally.longest_pause, last = max(tally.longest_pause, now - (last or now)), now
            self._moved[number].set()

        while not stop.is_set():
            tally.answers += 1
            try:
                answer = await ask(self._http, self._bodies[number], self._timeout_s, on_token)
                tally.changed += answer != self._expected[number]
            except Lost as error:
                tally.lost.append(str(error))
                self._moved[number].set()
                await asyncio.sleep(0.1)
