"""How long a text stream pauses when its engine is killed."""

import asyncio
import os
import signal
from itertools import pairwise
from statistics import median

import httpx

from foveal.errors import BenchError
from foveal.tools.bench.client import Endpoint, Timing, connect

_TOKENS = 64


def measure_pause(url: str, repeats: int) -> float:
    return median(pause_after_a_kill(url, engine_pid(url)) for _ in range(repeats))


def engine_pids(url: str) -> list[int]:
    return [engine["pid"] for engine in httpx.get(f"{url}/health", trust_env=False).json()["engines"]]


def engine_pid(url: str) -> int:
    return engine_pids(url)[0]


def pause_after_a_kill(url: str, pid: int, streams: int = 1) -> float:
    """The longest pause in any stream. Use one stream for each engine, so that the kill hits one."""
    return asyncio.run(_pause(url, pid, [Timing() for _ in range(streams)]))


async def _pause(url: str, pid: int, timings: list[Timing]) -> float:
    async with connect(Endpoint(url)) as client:
        asks = (
            client.ask([{"type": "text", "text": "Tell a story."}], _TOKENS, timing) for timing in timings
        )
        stories = asyncio.gather(*asks)
        while min(len(timing.arrivals) for timing in timings) < _TOKENS // 4 and not stories.done():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        if stories.done():
            raise BenchError(f"the stream ended before the kill: {stories.exception()}")
        os.kill(pid, signal.SIGKILL)
        await stories
    return max(later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals))
