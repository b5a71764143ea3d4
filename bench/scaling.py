"""`python bench/scaling.py`: time and memory at ten times the streams, the context and the cached images.

The model is the default one with tiny random layers, so that arithmetic does not hide the bookkeeping. Each
size gets a new server. Memory is the rise in the frontend's and the engine's peaks after one small request.
"""

import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import uvloop
from memory import peak_resident_bytes
from PIL import Image
from recovery import engine_pid
from serving import foveal_serve
from verdicts import Target, judge

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.models.download import find_model
from foveal.runtime.tasks import gather_in_order
from foveal.tools.bench import client
from foveal.tools.bench.client import Client
from foveal.tools.bench.pictures import image_part

Parts = list[dict[str, object]]
Scenario = Callable[[Client, int], Awaitable[dict[str, float]]]  # seconds, by what was timed

FACTOR = 10
NOISE = 1.25  # the allowance for noise, when growth equals that of the work
_STREAMS, _CONTEXT, _IMAGES = 25, 1600, 80
_WIDTH, _TILE, _REPEATS = 128, 32, 3
MEMORY = "memory"


async def streams(server: Client, count: int) -> dict[str, float]:
    seconds = await _seconds(lambda: gather_in_order(server.ask(random_words(16), 48) for _ in range(count)))
    return {"time": seconds}


async def context(server: Client, tokens: int) -> dict[str, float]:
    known = random_words(tokens)
    await server.ask(known)
    return {
        "a new prompt": await _seconds(lambda: server.ask(random_words(tokens))),
        "32 tokens after a cached one": await _seconds(lambda: server.ask(known, 32)),
    }


async def cached_images(server: Client, count: int) -> dict[str, float]:
    pictures = [_picture() for _ in range(count)]
    began = time.perf_counter()
    await gather_in_order((server.ask([picture]) for picture in pictures), ahead=8)
    filling = time.perf_counter() - began
    await server.ask(pictures)
    return {
        "taking them in": filling,
        "one of them": median([(await server.ask([picture])).first_token for picture in pictures[:_IMAGES]]),
        "all in one prompt": await _seconds(lambda: server.ask(pictures)),
    }


def measure_scaling() -> list[Target]:
    """Each target is a figure's growth divided by the growth of the work."""
    scenarios: list[tuple[str, Scenario, int]] = [
        ("streams", streams, _STREAMS),
        ("context", context, _CONTEXT),
        ("cached images", cached_images, _IMAGES),
    ]
    work = {"a new prompt": _prefill_flop(FACTOR * _CONTEXT) / _prefill_flop(_CONTEXT), "one of them": 1}
    targets: list[Target] = []
    with tempfile.TemporaryDirectory() as model:
        _save_tiny_model(model)
        flags = model, "--max-num-seqs", str(FACTOR * _STREAMS), "--kv-cache-mb", "256"
        for name, scenario, size in scenarios:
            small, large = (measure_on_a_new_server(flags, scenario, n) for n in (size, FACTOR * size))
            for what in small:
                unit, times = "MB" if what == MEMORY else "s", work.get(what, FACTOR)
                print(
                    f"{name} from {size} to {FACTOR * size}, {what}: {small[what]:.3g} to "
                    f"{large[what]:.3g} {unit}, for {times:.3g} times the work"
                )
                targets.append(
                    (f"{name}, {what} / work", large[what] / small[what] / times, "at most", NOISE)
                )
    return targets


def measure_on_a_new_server(flags: Sequence[str], scenario: Scenario, size: int) -> dict[str, float]:
    async def run(url: str, pids: list[int]) -> dict[str, float]:
        async with client.connect(client.Endpoint(url)) as server:
            await server.ask([_picture()], 4)
            for pid in pids:
                _reset_peak(pid)
            before = sum(map(_peak_mb, pids))
            return await scenario(server, size) | {MEMORY: sum(map(_peak_mb, pids)) - before}

    # By default malloc keeps freed blocks of up to 32 MB, in which the small size's memory would hide.
    with foveal_serve(*flags, MALLOC_MMAP_THRESHOLD_=str(2**20)) as server:
        return uvloop.run(run(server.url, [server.pid, engine_pid(server.url)]))


def _reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _peak_mb(pid: int) -> float:
    return peak_resident_bytes(pid) / 1e6


async def _seconds(work: Callable[[], Awaitable[object]]) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return median(times)


def random_words(count: int) -> Parts:
    """A prompt of random one-token words, so that no two prompts share a block."""
    words = random.choices(["red", "green", "blue", "house", "field", "sun", "door", "roof"], k=count)
    return [{"type": "text", "text": " ".join(words)}]


def _picture() -> dict[str, object]:
    return image_part(Image.frombytes("RGB", (_TILE, _TILE), random.randbytes(3 * _TILE**2)), "png")


def _prefill_flop(tokens: int) -> float:
    """The FLOP of one tiny layer: 9 square matrices for each token, and attention to earlier tokens."""
    return 2 * 9 * _WIDTH**2 * tokens + 2 * _WIDTH * tokens**2


def _save_tiny_model(folder: str) -> None:
    # Imported late: they take seconds and memory, and the other measurements need neither.
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source, edge = find_model(DEFAULT_MODEL), {"longest_edge": _TILE}
    config: Any = transformers.AutoConfig.from_pretrained(source)
    layers = {
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config.text_config.update(layers | {"num_key_value_heads": 1, "max_position_embeddings": 2**15})
    config.vision_config.update(layers | {"image_size": _TILE, "patch_size": 4})
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(source, size=edge, max_image_size=edge)
    processor.image_seq_len = (_TILE // 4 // config.scale_factor) ** 2
    processor.save_pretrained(folder)


if __name__ == "__main__":
    judge(measure_scaling())
