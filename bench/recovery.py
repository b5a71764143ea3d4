"""How long a text stream pauses when its engine is killed."""

import asyncio
import os
import signal
from itertools import pairwise
from statistics import median

import httpx

from foveal.bench.client import Target, Timing, connect
from foveal.errors import BenchError

_TOKENS = 64


def measure_pause(url: str, repeats: int) -> float:
    return median(asyncio.run(_pause(url, engine_pid(url))) for _ in range(repeats))


def engine_pid(url: str) -> int:
    return int(httpx.get(f"{url}/health").json()["engines"][0]["pid"])


async def _pause(url: str, pid: int) -> float:
    timing = Timing()
    async with connect(Target(url)) as client:
        story = asyncio.create_task(client.ask([{"type": "text", "text": "Tell a story."}], _TOKENS, timing))
        while len(timing.arrivals) < _TOKENS // 4 and not story.done():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        if story.done():
            raise BenchError(f"the stream ended before the kill: {story.exception()}")
        os.kill(pid, signal.SIGKILL)
        await story
    return max(later - earlier for earlier, later in pairwise(timing.arrivals))
