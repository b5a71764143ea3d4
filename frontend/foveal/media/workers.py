"""The pool of media workers: subprocesses that run native decoders on strangers' bytes."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Self

import msgspec

from foveal.errors import EngineError, StartError
from foveal.media.item import MediaError
from foveal.media.jobs import LENGTH_BYTES, Answer, Cut, Job, Refused
from foveal.tasks import abandon

_Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_answers = msgspec.msgpack.Decoder(Answer)


class MediaWorkers:
    """Workers are forked as they are needed. One that dies or passes its deadline costs only its job."""

    def __init__(self, deadline: float = 60) -> None:
        self.size = min(max((os.cpu_count() or 1) // 2, 2), 8)
        self._deadline = deadline
        self._slots = asyncio.Semaphore(self.size)
        # A video can take minutes, so one worker is kept for images.
        self._video_slots = asyncio.Semaphore(self.size - 1)
        self._idle: list[_Link] = []
        self._busy: set[asyncio.Task[Answer]] = set()
        self._nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._busy:
            abandon(task)
        for _, writer in self._idle:
            writer.close()
        if self._nursery:
            process, control = self._nursery
            control.close()
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its own group: itself and the workers
                process.wait()

    def start(self) -> socket.socket:
        """Start the nursery unless it runs, and return the socket on which it takes orders."""
        if self._nursery and self._nursery[0].poll() is not None:
            self._nursery[1].close()
            self._nursery = None
        if self._nursery is None:
            control, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "foveal.media.nursery", str(self._deadline)]
                # One thread for each library, since a process with threads cannot fork safely.
                environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), env=environment, start_new_session=True
                )
            self._nursery = process, control
        return self._nursery[1]

    async def ready(self) -> None:
        try:
            self._idle.append(await self._fork())
        except EngineError as error:
            raise StartError(str(error)) from error

    async def run(self, job: Job) -> Answer:
        """Raises `MediaError`. If its caller leaves, a job keeps its slot to the end of its picture."""
        is_long = isinstance(job, Cut) and job.frames is not None
        async with self._video_slots if is_long else contextlib.nullcontext():
            await self._slots.acquire()
            unwanted = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._exchange(job, unwanted))
            self._busy.add(task)
            task.add_done_callback(self._finished)
            try:
                answer = await asyncio.shield(task)
            finally:
                if is_long and not task.done():
                    unwanted.set_result(None)
        if isinstance(answer, Refused):
            raise MediaError(answer.message)
        return answer

    def _finished(self, task: asyncio.Task[Answer]) -> None:
        self._busy.remove(task)
        self._slots.release()

    async def _exchange(self, job: Job, unwanted: asyncio.Future[None]) -> Answer:
        reader, writer = await self._take_worker()
        body, began = msgspec.msgpack.encode(job), time.monotonic()
        try:
            writer.writelines([len(body).to_bytes(LENGTH_BYTES), body])
            unwanted.add_done_callback(lambda _: None if writer.is_closing() else writer.write_eof())
            length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
            answer: Answer = _answers.decode(await reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()
            if time.monotonic() - began >= self._deadline:
                return Refused(f"could not be decoded within {self._deadline:g} s")
            return Refused("could not be decoded: the decoder crashed")
        except BaseException:
            writer.close()
            raise
        if unwanted.done():
            writer.close()
        else:
            self._idle.append((reader, writer))
        return answer

    async def _take_worker(self) -> _Link:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await self._fork()

    async def _fork(self) -> _Link:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=2**24)
        try:
            with theirs:
                socket.send_fds(self.start(), [b"+"], [theirs.fileno()])
            await reader.readexactly(1)
        except (asyncio.IncompleteReadError, OSError) as error:
            writer.close()
            raise EngineError("a media worker could not be started", 503) from error
        return reader, writer
