"""Time and memory on the checkpoint itself, at ten times the pixels, the context and the streams."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from scaling import FACTOR, MEMORY, NOISE, measure_on_a_new_server, random_words
from serving import split_model
from verdicts import Target
from work import Shapes

from foveal.models.download import find_model
from foveal.runtime.tasks import gather_in_order
from foveal.tools.bench.client import Client
from foveal.tools.bench.pictures import image_part, new_photo

Load = Callable[[Client, int], Awaitable[object]]  # its number is a multiple of the smallest load

_PHOTOS = {1: (384, 256), FACTOR: (1280, 768)}
_CONTEXT, _STREAMS, _ANSWER = 200, 2, 32


def measure_growth(flags: Sequence[str]) -> list[Target]:
    """Time may grow as fast as the FLOPs do, and memory as fast as the load."""
    shapes = Shapes(find_model(split_model(flags)[0]))

    def photo_flops(times: int) -> float:
        work = shapes.work(*_PHOTOS[times])
        return work.encoder_flops + work.prefill_flops

    cases: dict[str, tuple[Load, Callable[[int], float]]] = {
        "pixels": (lambda server, times: server.ask([image_part(new_photo(*_PHOTOS[times]))]), photo_flops),
        "context": (
            lambda server, times: server.ask(random_words(times * _CONTEXT)),
            lambda times: shapes.prefill_flops(times * _CONTEXT),
        ),
        "streams": (
            lambda server, times: gather_in_order(
                server.ask(random_words(16), _ANSWER) for _ in range(times * _STREAMS)
            ),
            float,
        ),
    }
    targets: list[Target] = []
    for name, (load, work) in cases.items():
        small, large = (measure_on_a_new_server(flags, partial(_timed, load), times) for times in (1, FACTOR))
        for what, unit, times in (("time", "s", work(FACTOR) / work(1)), (MEMORY, "MB", FACTOR)):
            print(f"{name}, {what}: {small[what]:.3g} to {large[what]:.3g} {unit}, for {times:.3g}x the work")
            targets.append(
                (f"growth of {name}, {what} / work", large[what] / small[what] / times, "at most", NOISE)
            )
    return targets


async def _timed(load: Load, server: Client, times: int) -> dict[str, float]:
    began = time.perf_counter()
    await load(server, times)
    return {"time": time.perf_counter() - began}
