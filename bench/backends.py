"""`python bench/backends.py`: the time to build each kind of remote worker's payload, and its size.

No remote worker is needed: the time ends where the message would be handed to gRPC.
"""

import asyncio
import io
import mmap
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import grpc
import uvloop
from verdicts import Target, judge

from foveal.backends.remote.dialect import Attempt, Dialect
from foveal.backends.remote.pictures import Pictures
from foveal.backends.remote.sglang import Sglang
from foveal.backends.remote.trtllm import Trtllm
from foveal.backends.remote.vllm import Vllm
from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.inputs.prompt import Prompt, Raw
from foveal.media.config import MediaConfig
from foveal.media.content import Size, hashed
from foveal.media.item import MediaPart
from foveal.media.processor import MediaProcessor
from foveal.media.sources.reader import SourceReader
from foveal.media.uuids.cache import UuidCache
from foveal.media.workers.pool import MediaWorkers
from foveal.models.checkpoint import Checkpoint, load_checkpoint
from foveal.models.download import find_model
from foveal.pipeline.planning import Identified, MediaPlanner
from foveal.pipeline.rendering import lay_out
from foveal.runtime.admission import Admission
from foveal.tools.bench.pictures import new_photo
from foveal_shared.fairness import FairThreads
from foveal_shared.sampling import SamplingParams

_REPEATS, _CACHE_MB = 9, 256
_TEXT = "<|im_start|>User:<image>What is in this picture?<end_of_utterance>\nAssistant:"


def measure_backends() -> list[Target]:
    return uvloop.run(_measure(load_checkpoint(find_model(DEFAULT_MODEL, remote=True))))


async def _measure(checkpoint: Checkpoint) -> list[Target]:
    async with MediaWorkers() as workers, grpc.aio.insecure_channel("127.0.0.1:0") as unused:
        await workers.ready()
        processor = MediaProcessor(
            workers,
            SourceReader(MediaConfig(), Admission(), FairThreads(2, "request")),
            UuidCache(0),
            _CACHE_MB,
        )
        pictures, halves = Pictures(_CACHE_MB), Vllm(unused, checkpoint)
        halves.server.multimodal_encoder_dtype = "bfloat16"
        dialects: dict[str, Dialect[Any]] = {
            "vLLM, float32": Vllm(unused, checkpoint),
            "vLLM, bfloat16": halves,
            "SGLang": Sglang(unused, checkpoint),
            "TensorRT-LLM": Trtllm(unused, checkpoint),
        }
        print(f"{'backend':<16}{'new, ms':>10}{'known, ms':>11}{'longest stall, ms':>19}{'bytes':>12}")
        targets: list[Target] = []
        for name, dialect in dialects.items():
            rounds = []
            for _ in range(_REPEATS):
                attempt, jpeg = _attempt(checkpoint, processor)
                work = partial(_assemble, dialect, attempt, pictures)
                (new, _, _), (known, stall, payload) = await _timed(work), await _timed(work)
                size = len(payload)
                rounds.append((new, known, stall, known / _copy_seconds(payload), size, size - len(jpeg)))
            new, known, stall, copies, size, more = map(median, zip(*rounds, strict=True))
            print(f"{name:<16}{new * 1e3:>10.1f}{known * 1e3:>11.1f}{stall * 1e3:>19.1f}{size:>12,.0f}")
            if isinstance(dialect, Trtllm):
                targets.append((f"{name}: bytes beyond the JPEG", more, "under", 1024))
            else:
                targets.append((f"{name}: a known photo / copying its bytes", copies, "at most", 2))
        return targets


def _attempt(checkpoint: Checkpoint, processor: MediaProcessor) -> tuple[Attempt, bytes]:
    assert checkpoint.family is not None
    photo, file = new_photo(), io.BytesIO()
    photo.save(file, "JPEG", quality=90)
    planner = checkpoint.family.planners["image"]
    part = MediaPart("image", None, "image", planner.resolve({}))
    found = Identified(part, hashed(file.getvalue()), size := Size(photo.height, photo.width))
    item = MediaPlanner(checkpoint.family, processor).item(found, planner.plan(size, part.options), b"")
    prompt = lay_out(Prompt(Raw(_TEXT, (part,)), "prompt"), [item], checkpoint, 2**18)
    return Attempt("0" * 32, prompt, (), SamplingParams(max_tokens=64)), file.getvalue()


async def _assemble(dialect: Dialect[Any], attempt: Attempt, pictures: Pictures) -> bytes:
    media = [await dialect.media(item, pictures) for item in attempt.prompt.items]
    return await asyncio.to_thread(dialect.assemble, attempt, media)


async def _timed(work: Callable[[], Awaitable[bytes]]) -> tuple[float, float, bytes]:
    """Run `work`, and return its seconds, the longest that it blocked the event loop, and its result."""
    ticks = [time.perf_counter()]
    task = asyncio.ensure_future(work())
    while not task.done():
        await asyncio.wait([task], timeout=0.001)
        ticks.append(time.perf_counter())
    return ticks[-1] - ticks[0], max(later - earlier for earlier, later in pairwise(ticks)), task.result()


def _copy_seconds(payload: bytes) -> float:
    """Copy into new pages. malloc only sometimes has used ones, which take a tenth of the time."""
    began = time.perf_counter()
    with mmap.mmap(-1, len(payload), mmap.MAP_PRIVATE) as pages:
        pages.write(payload)
    return time.perf_counter() - began


if __name__ == "__main__":
    judge(measure_backends())
