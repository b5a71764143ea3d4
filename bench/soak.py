"""`python bench/soak.py [IMAGES]`: memory under oversized requests, many images and an hour of frames.

The model is the tests' tiny checkpoint, with caches that are full within the first few hundred images.
"""

import json
import random
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from memory import peak_resident_bytes
from PIL import Image
from recovery import engine_pid
from serving import Server, foveal_serve
from verdicts import Target, judge
from websockets.sync.client import ClientConnection, connect

from foveal.tools.bench.pictures import image_part

_SAVE = "import sys; from tests.support.checkpoints import save_vision_model as save; save(sys.argv[1])"
_SAMPLES = 10
_CLIENTS = 8
_HOUR_OF_FRAMES = 3600  # at one a second; they are sent as fast as they are read


def new_picture(seed: int) -> dict[str, object]:
    return image_part(Image.frombytes("RGB", (64, 48), random.Random(seed).randbytes(64 * 48 * 3)), "png")


def png_that_declares(side: int) -> dict[str, object]:
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0"),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk)) for chunk in chunks)
    url = "data:image/png;base64," + b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def ask(http: httpx.Client, part: dict[str, object]) -> httpx.Response:
    return http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [part]}], "max_tokens": 2}
    )


def peak_bytes(server: Server) -> int:
    root = psutil.Process(server.pid)
    return sum(peak_resident_bytes(process.pid) for process in (root, *root.children(recursive=True)))


def refusals(server: Server, http: httpx.Client) -> list[Target]:
    oversized = {
        "longest_edge 1000000": new_picture(-1) | {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}},
        "a 60000x60000 PNG": png_that_declares(60_000),
    }
    targets: list[Target] = []
    for name, part in oversized.items():
        before, began = peak_bytes(server), time.perf_counter()
        reply = ask(http, part)
        seconds = time.perf_counter() - began
        if reply.status_code != 400:
            sys.exit(f"{name} was not refused: {reply.text}")
        targets.append((f"{name}, seconds", seconds, "at most", 1))
        targets.append((f"{name}, peak after / before", peak_bytes(server) / before, "at most", 1.01))
    return targets


def ask_about(http: httpx.Client, seeds: range) -> None:
    with ThreadPoolExecutor(_CLIENTS) as clients:
        for reply in clients.map(lambda seed: ask(http, new_picture(seed)), seeds):
            reply.raise_for_status()


def show_live(socket: ClientConnection, seeds: range) -> None:
    """Send frames on one connection, and after every tenth a question that stays in the conversation."""

    def send(part: dict[str, object], *more: dict[str, object], until: str) -> None:
        item = {"type": "message", "role": "user", "content": [part]}
        for event in {"type": "conversation.item.create", "item": item}, *more:
            socket.send(json.dumps(event))
        while (event := json.loads(socket.recv()))["type"] != until:
            if event["type"] == "error":
                sys.exit(f"a live connection got {event}")

    for seed in seeds:
        frame: Any = new_picture(2**32 + seed)
        send({"type": "input_image", "image_url": frame["image_url"]["url"]}, until="conversation.item.done")
        if not seed % 10:
            ask: dict[str, object] = {"type": "response.create", "response": {"max_output_tokens": 8}}
            send({"type": "input_text", "text": "What is it?"}, ask, until="response.done")


def soak(server: Server, send: Callable[[range], None], count: int, noun: str) -> list[Target]:
    processes = {"frontend": psutil.Process(server.pid), "engine": psutil.Process(engine_pid(server.url))}
    sizes: dict[str, list[int]] = {name: [] for name in processes}
    step = count // _SAMPLES
    for first in range(1, step * _SAMPLES, step):
        send(range(first, first + step))
        for name, process in processes.items():
            sizes[name].append(process.memory_info().rss)
    targets: list[Target] = []
    for name, each in sizes.items():
        print(f"{name} resident MB, every {step} {noun}s:", *(f"{size / 1e6:.1f}" for size in each))
        late = each[_SAMPLES // 2 - 1 :]
        # Beside hundreds of megabytes of libraries, a steady leak hides in the ratio. The slope shows it.
        slope = median(after - before for before, after in pairwise(late)) / step
        targets.append((f"{noun}s, {name}, at the end / halfway", late[-1] / late[0], "at most", 1.01))
        targets.append((f"{noun}s, {name}, bytes each since halfway", slope, "at most", 200))
    return targets


def main() -> None:
    images = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
    with tempfile.TemporaryDirectory() as model:
        subprocess.run([sys.executable, "-c", _SAVE, model], cwd=Path(__file__).parents[1], check=True)
        with (
            foveal_serve(model, "--kv-cache-mb", "8", "--encoder-cache-mb", "4") as server,
            httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
        ):
            ask(http, new_picture(0)).raise_for_status()
            targets = refusals(server, http) + soak(server, partial(ask_about, http), images, "image")
            with connect(f"ws{server.url.removeprefix('http')}/v1/realtime", proxy=None) as socket:
                targets += soak(server, partial(show_live, socket), _HOUR_OF_FRAMES, "frame")
    judge(targets)


if __name__ == "__main__":
    main()
