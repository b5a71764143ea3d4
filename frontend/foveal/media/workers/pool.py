"""The pool of media workers: subprocesses that run native decoders on strangers' bytes."""

import asyncio
import contextlib
from typing import Self

import msgspec

from foveal.errors import EngineError, StartError
from foveal.media.item import MediaError
from foveal.media.transforms import Preload
from foveal.media.transforms.processor import ModelSource
from foveal.media.workers.jobs import Answer, Cut, Job, Refused, media_of, pixels_of, with_media, with_pixels
from foveal.runtime.fork_server import Child, ForkServer, NoChild
from foveal.runtime.tasks import abandon
from foveal_shared.cores import usable_cores
from foveal_shared.fairness import FairSlots
from foveal_shared.forks import pack_number

_FORK_SECONDS = 10
_PIECE_BYTES = 2**20  # a transport copies what it cannot send at once
# One thread for each library, since a process with threads cannot fork safely.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
PRELOAD_VARIABLE = "FOVEAL_MEDIA_PRELOAD"
_answers = msgspec.msgpack.Decoder(Answer)


class MediaWorkers:
    """Workers are forked as they are needed. One that dies or passes its deadline costs at most its job."""

    def __init__(
        self,
        deadline: float = 60,
        preload: Preload = None,
        source: ModelSource | None = None,
        threads: int | None = None,
    ) -> None:
        """`source` is the checkpoint whose family's transforms will run, and `threads` is `--threads`."""
        self.size = min(max(usable_cores(threads) // 2, 2), 8)
        self._deadline = deadline
        self._slots = FairSlots(self.size)
        # A video can take minutes, so one worker is kept for images.
        self._video_slots = FairSlots(self.size - 1)
        self._workers: set[Child] = set()
        self._idle: list[Child] = []
        self._busy: set[asyncio.Task[Answer]] = set()
        environment = _ENVIRONMENT | {PRELOAD_VARIABLE: msgspec.json.encode((preload, source)).decode()}
        self._fork_server = ForkServer("foveal.media.workers.main", environment, _FORK_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._busy:
            abandon(task)
        for worker in list(self._workers):
            self._dismiss(worker)
        self._fork_server.close()

    def start(self) -> None:
        """Begin the imports, which take seconds."""
        self._fork_server.start()

    async def ready(self) -> None:
        try:
            self._idle.append(await self._take_worker())
        except EngineError as error:
            raise StartError(str(error)) from error

    async def run(self, job: Job) -> Answer:
        """Raises `MediaError`. If its caller leaves, a video stops, and a picture runs to its end."""
        is_long = isinstance(job, Cut) and job.frames is not None
        cost = len(media_of(job)) if isinstance(job, Cut) else 1
        async with self._video_slots.hold(cost) if is_long else contextlib.nullcontext():
            release = await self._slots.acquire(cost)
            task = asyncio.create_task(self._attempt(job))
            self._busy.add(task)
            task.add_done_callback(self._busy.remove)
            task.add_done_callback(lambda _: release())
            answer = await (task if is_long else asyncio.shield(task))
        if isinstance(answer, Refused):
            raise MediaError(answer.message)
        return answer

    async def _attempt(self, job: Job) -> Answer:
        """A worker may have been killed from outside, so only a second death blames the file."""
        answer = await self._exchange(await self._take_worker(), job)
        answer = answer or await self._exchange(await self._new_worker(), job)
        return answer or Refused("could not be decoded: the decoder crashed")

    async def _exchange(self, worker: Child, job: Job) -> Answer | None:
        """`None` if the worker died."""
        with contextlib.ExitStack() as unless_it_answers:
            unless_it_answers.callback(self._dismiss, worker)
            try:
                answer = await self._ask(worker, job)
            except TimeoutError:
                return Refused(f"could not be decoded within {self._deadline:g} s")
            except (asyncio.IncompleteReadError, ConnectionError, ValueError):
                return None
            unless_it_answers.pop_all()
        self._idle.append(worker)
        return answer

    async def _ask(self, worker: Child, job: Job) -> Answer:
        """Each frame of a clip has the whole deadline."""
        head, media = msgspec.msgpack.encode(with_media(job, b"")), memoryview(media_of(job))
        async with asyncio.timeout(self._deadline):
            worker.writer.write(pack_number(len(head)) + head + pack_number(len(media)))
            for start in range(0, len(media), _PIECE_BYTES):
                if worker.writer.is_closing():  # uvloop's write would raise a RuntimeError
                    raise ConnectionError
                worker.writer.write(media[start : start + _PIECE_BYTES])
                await worker.writer.drain()
        while True:
            async with asyncio.timeout(self._deadline):
                if length := await worker.read_number():
                    answer: Answer = _answers.decode(await worker.reader.readexactly(length))
                    pixels = [
                        await worker.reader.readexactly(await worker.read_number()) for _ in pixels_of(answer)
                    ]
                    return with_pixels(answer, iter(pixels))

    async def _take_worker(self) -> Child:
        while self._idle:
            worker = self._idle.pop()
            if not (worker.reader.at_eof() or worker.writer.is_closing()):
                return worker
            self._dismiss(worker)
        return await self._new_worker()

    async def _new_worker(self) -> Child:
        try:
            worker = await self._fork_server.fork()
        except NoChild as error:
            raise EngineError(f"a media worker {error}", 503) from error
        self._workers.add(worker)
        return worker

    def _dismiss(self, worker: Child) -> None:
        self._workers.discard(worker)
        worker.kill()
        worker.writer.transport.abort()
