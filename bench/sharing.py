"""How much other programs on the cores, and another API key's large jobs, slow a short request."""

import asyncio
import contextlib
import json
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import httpx
import uvloop
from serving import foveal_serve
from verdicts import Target

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.runtime.tasks import abandon
from foveal.tools.bench.pictures import image_part, new_photo

Body = dict[str, Any]
Job = list[Callable[[], Awaitable[object]]]

_CHAT = "/v1/chat/completions"
_BUSY, _REPEATS, _JOB_REQUESTS, _UPLOADS = 6, 5, 100, 2048
_HEAD_START_SECONDS = 3
_ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


def measure_busy(flags: Sequence[str]) -> list[Target]:
    with foveal_serve(*flags) as usual, foveal_serve(*flags, "--threads", "1") as single, _busy_processes():
        turns = [[_decode(server.url) for server in (usual, single)] for _ in range(_REPEATS)]
    ours, one = map(median, zip(*turns, strict=True))
    print(f"20 tokens beside {_BUSY} busy processes: {ours:.2f} s, and {one:.2f} s with --threads 1")
    return [("decoding beside busy processes / on one thread", ours / one, "at most", 1.5)]


def _decode(url: str) -> float:
    began = time.perf_counter()
    httpx.post(url + _CHAT, json=_short(tokens=20), timeout=None, trust_env=False).raise_for_status()
    return time.perf_counter() - began


@contextlib.contextmanager
def _busy_processes() -> Iterator[None]:
    """Run busy processes, each in its own session, since Linux may divide the CPU among sessions first."""
    with contextlib.ExitStack() as stack:
        for _ in range(_BUSY):
            process = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def measure_neighbours(flags: Sequence[str]) -> list[Target]:
    with foveal_serve(*flags, "--api-key", "greedy", "modest") as server:
        return uvloop.run(_neighbours(server.url))


async def _neighbours(url: str) -> list[Target]:
    def client(key: str) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncClient(
            base_url=url, headers={"x-api-key": key}, timeout=None, limits=limits, trust_env=False
        )

    async with client("greedy") as greedy, client("modest") as modest:
        layer = await _encoder_layer(modest)
        print(f"one encoder layer: {layer:.3f} s")
        targets: list[Target] = []
        for name, (make_job, shorts) in _JOBS.items():
            idle = [median([await _time(modest, short()) for _ in range(_REPEATS)]) for short in shorts]
            async with _running(make_job(greedy)):
                for short, alone in zip(shorts, idle, strict=True):
                    worst = max([await _time(modest, short()) for _ in range(_REPEATS)])
                    kind = short.__name__.removeprefix("_").removeprefix("with_")
                    print(f"{kind} beside {name}: at most {worst:.2f} s, and {alone:.2f} s when idle")
                    targets.append(
                        (f"{kind} beside {name} / its bound", worst / (10 * alone + layer), "at most", 1)
                    )
            await _until_idle(modest)
        return targets


def _short(tokens: int = 8, *parts: Body) -> Body:
    """A short request that misses every cache."""
    content = [*parts, {"type": "text", "text": "Name a river."}]
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "cache_salt": secrets.token_hex()}


def _with_picture() -> Body:
    return _short(8, image_part(new_photo(256, 192))) | _ONE_TILE


def _with_schema() -> Body:
    return _short() | {"structured_outputs": {"json": {"type": "object", "required": [secrets.token_hex()]}}}


def _choices(http: httpx.AsyncClient) -> Job:
    """One request for 64 choices, each as long as the context allows."""
    return [partial(http.post, _CHAT, json=_short() | {"n": 64, "max_tokens": None})]


def _photos(http: httpx.AsyncClient) -> Job:
    """Many large photos. Each has a new cache salt, so each is decoded and encoded."""
    photo = image_part(new_photo(4032, 3024))
    return [partial(http.post, _CHAT, content=json.dumps(_short(8, photo))) for _ in range(_JOB_REQUESTS)]


def _schemas(http: httpx.AsyncClient) -> Job:
    async def keep_asking() -> None:
        while True:
            await http.post(_CHAT, json=_with_schema())

    return [keep_asking] * _JOB_REQUESTS


def _uploads(http: httpx.AsyncClient) -> Job:
    async def upload() -> None:
        _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        with contextlib.closing(writer):
            writer.write(
                f"POST {_CHAT} HTTP/1.1\r\nx-api-key: greedy\r\ncontent-length: 99\r\n\r\n{{".encode()
            )
            await asyncio.Event().wait()

    return [upload] * _UPLOADS


_JOBS: dict[str, tuple[Callable[[httpx.AsyncClient], Job], Sequence[Callable[[], Body]]]] = {
    "64 choices": (_choices, [_short]),
    "100 new schemas": (_schemas, [_short, _with_schema]),
    "2,048 uploads": (_uploads, [_short]),
    "100 large photos": (_photos, [_short, _with_picture]),
}


@contextlib.asynccontextmanager
async def _running(job: Job) -> AsyncIterator[None]:
    async def run(request: Callable[[], Awaitable[object]]) -> None:
        await request()

    tasks = [asyncio.create_task(run(request)) for request in job]
    try:
        await asyncio.sleep(_HEAD_START_SECONDS)
        yield
        if sum(task.done() for task in tasks) > len(tasks) // 2:
            raise BenchError("the large job ended before the short requests did")
    finally:
        for task in tasks:
            abandon(task)


async def _time(http: httpx.AsyncClient, body: Body) -> float:
    began = time.perf_counter()
    (await http.post(_CHAT, json=body)).raise_for_status()
    return time.perf_counter() - began


async def _encoder_layer(http: httpx.AsyncClient) -> float:
    config = json.loads((find_model(DEFAULT_MODEL) / "config.json").read_bytes())
    replies = [(await http.post(_CHAT, json=_with_picture())).raise_for_status() for _ in range(3)]
    headers = (reply.headers["server-timing"] for reply in replies)
    timings = (dict(stage.split(";dur=") for stage in header.split(", ")) for header in headers)
    layers: int = config["vision_config"].get("num_hidden_layers", 12)
    return median(float(timing["encode"]) for timing in timings) / 1000 / layers


async def _until_idle(http: httpx.AsyncClient) -> None:
    while "foveal_queued_choices 0.0" not in (await http.get("/metrics")).text:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    await asyncio.sleep(1)
