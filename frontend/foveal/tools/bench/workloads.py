"""The named workloads. Each method call takes one measurement."""

import asyncio
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NoReturn

import numpy as np
from PIL.Image import Image

from foveal.errors import BenchError
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.tools.bench.client import Client, Timing
from foveal.tools.bench.live import first_token_after, takes_a_chat
from foveal.tools.bench.pictures import camera_frames, image_part, new_photo, with_changed_corner

Part = dict[str, object]

_DESCRIBE: Part = {"type": "text", "text": "Describe this image."}
_12MP = 4032, 3024
_MOVING, _MOSTLY_STILL = range(16), [0] * 6 + [1] * 5 + [2] * 5  # where the figure is in each frame
_ONE_TILE = {"do_image_splitting": False}  # as a clip's frames are
_STALL_TOKENS = 2000  # some servers give a stream a context of 2048


def _new_text(rest: str, random: np.random.Generator) -> Part:
    return {"type": "text", "text": f"{random.integers(10**6):06d}. {rest}"}


def _story(random: np.random.Generator) -> list[Part]:
    return [_new_text("Write a long story about a lighthouse.", random)]


class Workloads:
    def __init__(self, client: Client, salt: int | None = None) -> None:
        """With the same salt, the same calls send the same requests."""
        self._client = client
        self._random = np.random.default_rng(salt)
        self._known: dict[tuple[int, int], Part] = {}
        self._screen: Image | None = None

    async def warm_up(self, with_photo: bool) -> None:
        await (self._known_photo() if with_photo else self._client.ask(_story(self._random), 8))

    async def prepare(self, name: str) -> None:
        """Send the picture that a workload expects to be cached. Its first call would otherwise do this."""
        if name == "followup_12mp":
            await self._known_photo(*_12MP)
        elif name == "screen":
            await self._known_screen()

    async def cold(self) -> float:
        """Seconds to the first token, for a new JPEG."""
        return await self._first_token(image_part(new_photo(random=self._random)), _DESCRIBE)

    async def followup(self) -> float:
        """Seconds to the first token, for a cached photo with a new question."""
        return await self._first_token(await self._known_photo(), _new_text("What is in it?", self._random))

    async def followup_12mp(self) -> float:
        photo = await self._known_photo(*_12MP)
        return await self._first_token(photo, _new_text("What is in it?", self._random))

    async def moved(self) -> float:
        """The same, for a cached photo after new text: an encoder cache hit, and a prefix cache miss."""
        text = _new_text("Look at this.", self._random)
        return await self._first_token(text, await self._known_photo(), _DESCRIBE)

    async def screen(self) -> float:
        """The same, for a cached PNG with one corner changed."""
        changed = with_changed_corner(await self._known_screen(), self._random)
        return await self._first_token(image_part(changed, "png"), _DESCRIBE)

    async def camera(self) -> float:
        """The same, for 16 noisy frames, in two of which something has moved."""
        return await self._about(self._frames(_MOSTLY_STILL), noise_tolerance=True)

    async def clip(self) -> float:
        """The same, for 16 frames that all differ."""
        return await self._about(self._frames(_MOVING))

    async def live(self) -> float:
        """The same, for such frames that came before the question. Over HTTP they are sent again with it."""
        frames = self._frames(_MOVING)
        settings = {"temperature": 0, "max_output_tokens": 1, "mm_processor_kwargs": _ONE_TILE}
        if socket := await self._client.realtime():
            async with socket:
                if await takes_a_chat(socket, settings):
                    return await first_token_after(socket, frames, _new_text("What happens?", self._random))
        await self._about(frames)
        return await self._about(frames)

    async def stall(self) -> float:
        """The longest gap in a running text stream while a new photo is processed."""
        photo, streams = image_part(new_photo(random=self._random)), [Timing()]
        running = asyncio.create_task(self._stream_for_ever(streams))
        try:
            await _until_arrivals(streams, 4, running)
            answer = await self._client.ask([photo, _DESCRIBE])
            await _until_arrivals(streams, 1, running)
        finally:
            abandon(running)
        gaps = [gap for stream in streams for gap in pairwise(stream.arrivals)]
        silences = [end - start for start, end in gaps if end > answer.sent and start < answer.arrivals[0]]
        if not silences:
            raise BenchError("stall: no text stream ran while the photo was taken in")
        return max(silences)

    async def decode_1(self) -> float:
        """Tokens a second after the first, in one stream of 128."""
        timing = await self._client.ask(_story(self._random), 128)
        if len(timing.arrivals) < 2:
            raise BenchError("decode_1: the server sent its whole answer at once")
        return (timing.tokens - 1) / (timing.arrivals[-1] - timing.arrivals[0])

    async def decode_8(self) -> float:
        """Tokens a second in all, over 8 streams of 32, their prefill included."""
        return await self._rate_of(8, 32)

    async def decode_16(self) -> float:
        return await self._rate_of(16, 96)

    async def _rate_of(self, streams: int, tokens: int) -> float:
        began = time.perf_counter()
        timings = await gather_in_order(
            self._client.ask(_story(self._random), tokens) for _ in range(streams)
        )
        return sum(timing.tokens for timing in timings) / (time.perf_counter() - began)

    def _frames(self, places: Sequence[int]) -> list[Part]:
        return [image_part(frame) for frame in camera_frames(places, self._random)]

    async def _about(self, frames: list[Part], **options: object) -> float:
        parts = [*frames, _new_text("What happens?", self._random)]
        return (await self._client.ask(parts, mm_processor_kwargs=_ONE_TILE | options)).first_token

    async def _known_photo(self, width: int = 1024, height: int = 768) -> Part:
        if (width, height) not in self._known:
            self._known[width, height] = image_part(new_photo(width, height, self._random))
            await self._first_token(self._known[width, height], _DESCRIBE)
        return self._known[width, height]

    async def _known_screen(self) -> Image:
        if self._screen is None:
            self._screen = new_photo(random=self._random)
            await self._first_token(image_part(self._screen, "png"), _DESCRIBE)
        return self._screen

    async def _stream_for_ever(self, streams: list[Timing]) -> NoReturn:
        """Run text streams back to back, since a fast one may end before the photo is answered."""
        (random,) = self._random.spawn(1)  # the number of streams must not change later requests
        while True:
            await self._client.ask(_story(random), _STALL_TOKENS, streams[-1])
            streams.append(Timing())

    async def _first_token(self, *parts: Part) -> float:
        return (await self._client.ask(list(parts))).first_token


async def _until_arrivals(streams: list[Timing], more: int, running: asyncio.Task[NoReturn]) -> None:
    def arrivals() -> int:
        return sum(len(stream.arrivals) for stream in streams)

    count = arrivals() + more
    while arrivals() < count:
        if (await asyncio.wait([running], timeout=0.005))[0]:
            running.result()
