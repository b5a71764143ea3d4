"""The pool of media workers. Native decoders can crash or hang on a bad file, so they run in subprocesses."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Self

import msgspec

from foveal.errors import EngineError, StartError
from foveal.media.content import MediaFile
from foveal.media.item import MediaError
from foveal.media.transforms import Preload
from foveal.media.transforms.processor import ModelSource
from foveal.media.workers.jobs import Answer, Decode, Job, Refused, count_answers
from foveal.runtime.fork_server import Child, ForkError, ForkServer
from foveal.runtime.tasks import abandon
from foveal_shared.cores import usable_cores
from foveal_shared.fairness import FairSlots
from foveal_shared.forks import MemoryFile, send

PRELOAD_VARIABLE = "FOVEAL_MEDIA_PRELOAD"
_FORK_SECONDS = 10
_INLINE_BYTES = 2**19  # a larger file is copied off the event loop
# One thread for each library, since a process with threads cannot fork safely.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

OnAnswer = Callable[[int, Any], None]  # takes an answer's index and the answer


class MediaWorkers:
    """Workers are forked as they are needed. One that dies or passes its deadline costs at most its job."""

    def __init__(
        self,
        deadline: float = 60,
        preload: tuple[Preload, ModelSource] | None = None,
        threads: int | None = None,
    ) -> None:
        """`preload` says what to load before workers are forked, and from where. `threads` is `--threads`."""
        self.size = min(max(usable_cores(threads) // 2, 2), 8)
        self._deadline = deadline
        self._slots = FairSlots(self.size)
        self._video_slots = FairSlots(self.size - 1)  # a video can take minutes, so one is left for images
        self._workers: set[Child] = set()
        self._idle: list[Child] = []
        self._busy: set[asyncio.Task[list[Answer]]] = set()
        environment = _ENVIRONMENT | {PRELOAD_VARIABLE: msgspec.json.encode(preload).decode()}
        self._fork_server = ForkServer("foveal.media.workers.main", environment, _FORK_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._busy:
            abandon(task)
        for worker in list(self._workers):
            self._end(worker)
        self._fork_server.close()

    def start(self) -> None:
        """Start the fork server, whose imports take seconds."""
        self._fork_server.start()

    async def ready(self) -> None:
        try:
            self._idle.append(await self._take_worker())
        except EngineError as error:
            raise StartError(str(error)) from error

    async def run(
        self, job: Job, file: MediaFile | None = None, on_answer: OnAnswer | None = None
    ) -> list[Any]:
        """Run a job and return its answers: one for each frame or page, or else one. Raises `MediaError`.

        `on_answer` gets each answer as it arrives, and again if the job is retried. If the caller is
        cancelled, a video stops, and any other job runs to its end so that its worker can be kept.
        """
        is_video = isinstance(job, Decode) and job.frames is not None
        cost = file.nbytes if file and isinstance(job, Decode) else 1
        async with self._video_slots.hold(cost) if is_video else contextlib.nullcontext():
            release = await self._slots.acquire(cost)
            task = asyncio.create_task(self._try_twice(job, file, on_answer))
            self._busy.add(task)
            task.add_done_callback(self._busy.remove)
            task.add_done_callback(lambda _: release())
            answers = await (task if is_video else asyncio.shield(task))
        if isinstance(answers[-1], Refused):
            raise MediaError(answers[-1].message)
        return answers

    async def _try_twice(self, job: Job, file: MediaFile | None, on_answer: OnAnswer | None) -> list[Answer]:
        """A worker may have been killed from outside, so only a second death is blamed on the file."""
        try:
            # Copying holds the bytes twice for a moment, so it is done only while the job has a slot.
            is_slow = file and isinstance(file.data, bytes) and file.nbytes > _INLINE_BYTES
            shared = (await asyncio.to_thread(file.share) if is_slow else file.share()) if file else None
            for get_worker in (self._take_worker, self._new_worker):
                worker = await get_worker()
                with contextlib.suppress(ConnectionError, ValueError), contextlib.ExitStack() as on_failure:
                    on_failure.callback(self._end, worker)
                    answers = await self._ask(worker, job, shared, on_answer)
                    on_failure.pop_all()
                    self._idle.append(worker)
                    return answers
        except TimeoutError:
            return [Refused(f"could not be decoded within {self._deadline:g} s")]
        except OSError as error:  # this process is out of descriptors or memory
            raise EngineError(f"a file cannot be passed to a media worker: {error}", 503) from error
        return [Refused("could not be decoded: the decoder crashed")]

    async def _ask(
        self, worker: Child, job: Job, file: MemoryFile | None, on_answer: OnAnswer | None
    ) -> list[Answer]:
        send(worker.link, job, *([] if file is None else [file.descriptor]))
        answers: list[Answer] = []
        for index in range(count_answers(job)):
            async with asyncio.timeout(self._deadline):  # each frame or page has the whole deadline
                answers.append(answer := await worker.receive(Answer))
            if isinstance(answer, Refused):
                break
            if on_answer:
                on_answer(index, answer)
        return answers

    async def _take_worker(self) -> Child:
        while self._idle:
            if not (worker := self._idle.pop()).has_ended:
                return worker
            self._end(worker)
        return await self._new_worker()

    async def _new_worker(self) -> Child:
        try:
            worker = await self._fork_server.fork()
        except ForkError as error:
            raise EngineError(f"a media worker {error}", 503) from error
        self._workers.add(worker)
        return worker

    def _end(self, worker: Child) -> None:
        self._workers.discard(worker)
        worker.close()
