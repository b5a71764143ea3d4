"""The workloads. Each call of one gives one measurement."""

import asyncio
import random
import time
from itertools import pairwise

from PIL.Image import Image

from foveal.bench.client import Client, Timing
from foveal.bench.pictures import image_part, new_photo, with_changed_corner
from foveal.errors import BenchError
from foveal.tasks import abandon, gather_in_order

Part = dict[str, object]

_DESCRIBE: Part = {"type": "text", "text": "Describe this image."}
_STALL_TOKENS = 2000


def _new_text(rest: str) -> Part:
    return {"type": "text", "text": f"{random.randrange(10**6):06d}. {rest}"}


def _story() -> list[Part]:
    return [_new_text("Write a long story about a lighthouse.")]


class Workloads:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[tuple[int, int], Part] = {}
        self._screen: Image | None = None

    async def warm_up(self, with_photo: bool) -> None:
        await (self._known_photo() if with_photo else self._client.ask(_story(), 8))

    async def cold(self) -> float:
        """Seconds to the first token, for a new JPEG."""
        return await self._first_token(image_part(new_photo()), _DESCRIBE)

    async def followup(self) -> float:
        """The same, for a known photo with a new question."""
        return await self._first_token(await self._known_photo(), _new_text("What is in it?"))

    async def followup_12mp(self) -> float:
        return await self._first_token(await self._known_photo(4032, 3024), _new_text("What is in it?"))

    async def moved(self) -> float:
        """A known photo behind new text: the encoder's output can serve, and the prefix cannot."""
        return await self._first_token(_new_text("Look at this."), await self._known_photo(), _DESCRIBE)

    async def screen(self) -> float:
        """A known PNG with one corner changed."""
        if self._screen is None:
            self._screen = new_photo()
            await self._first_token(image_part(self._screen, "png"), _DESCRIBE)
        return await self._first_token(image_part(with_changed_corner(self._screen), "png"), _DESCRIBE)

    async def stall(self) -> float:
        """The longest silence of a running text stream while a new photo is taken in."""
        photo, stream = image_part(new_photo()), Timing()
        running = asyncio.create_task(self._client.ask(_story(), _STALL_TOKENS, stream))
        try:
            await _until_arrivals(stream, 4, running)
            before = len(stream.arrivals)
            await self._first_token(photo, _DESCRIBE)
            if running.done():
                running.result()
                raise BenchError("stall: the text stream ended before the photo was answered")
            await _until_arrivals(stream, len(stream.arrivals) + 1, running)
        finally:
            abandon(running)
        return max(later - earlier for earlier, later in pairwise(stream.arrivals[before - 1 :]))

    async def decode_1(self) -> float:
        """Tokens a second after the first, in one stream of 128."""
        timing = await self._client.ask(_story(), 128)
        if len(timing.arrivals) < 2:
            raise BenchError("decode_1: the server sent its whole answer at once")
        return (timing.tokens - 1) / (timing.arrivals[-1] - timing.arrivals[0])

    async def decode_16(self) -> float:
        """Tokens a second in all, over 16 streams of 96, their prefill included."""
        began = time.perf_counter()
        timings = await gather_in_order(self._client.ask(_story(), 96) for _ in range(16))
        return sum(timing.tokens for timing in timings) / (time.perf_counter() - began)

    async def _known_photo(self, width: int = 1024, height: int = 768) -> Part:
        if (width, height) not in self._known:
            self._known[width, height] = image_part(new_photo(width, height))
            await self._first_token(self._known[width, height], _DESCRIBE)
        return self._known[width, height]

    async def _first_token(self, *parts: Part) -> float:
        return (await self._client.ask(list(parts))).first_token


async def _until_arrivals(timing: Timing, count: int, running: asyncio.Task[Timing]) -> None:
    while len(timing.arrivals) < count:
        if (await asyncio.wait([running], timeout=0.005))[0]:
            running.result()
            return
