"""The engine's loop. It owns the socket and all state, and hands each batch to the runner's thread."""

import asyncio
import gc
import logging
import os
from functools import partial
from typing import NoReturn

import zmq.asyncio

from foveal_engine.scheduler.batch import Batch, Result
from foveal_engine.scheduler.transfers import Transfer
from foveal_engine.startup import Engine, start_engine
from foveal_engine.store.connector import Connector
from foveal_engine.store.copier import Copier
from foveal_engine.structured.compiler import GrammarCompiler
from foveal_engine.worker.contention import follow_free_cores
from foveal_engine.worker.options import most_torch_threads
from foveal_engine.worker.thread import RunnerThread
from foveal_shared.config import Launch
from foveal_shared.messages import Abort, Beat, CannotStart, Inspect, StoreNote, Submit, Supply, Vocabulary
from foveal_shared.store import Store
from foveal_shared.wire import open_socket, pack_events, unpack_command

logger = logging.getLogger(__name__)


async def serve(launch: Launch) -> None:
    """Load the model and serve, sending heartbeats from the start. An error in any part ends the engine."""
    socket = open_socket(zmq.asyncio.Context.instance())
    socket.connect(f"ipc://{launch.socket_path}")
    config, thread = launch.config, RunnerThread()
    engine: Engine | None = None

    async def beat() -> NoReturn:
        while True:
            heartbeat = Beat(engine.runner.layers, engine.scheduler.has_work) if engine else Beat()
            await socket.send(pack_events([heartbeat]))
            await asyncio.sleep(config.heartbeat_seconds)

    beating = asyncio.create_task(beat())
    try:
        start = partial(
            start_engine,
            config,
            launch.fault_hooks,
            budgets=launch.budgets,
            number=launch.number,
            file_hashes=launch.file_hashes,
            adapters=launch.adapters,
        )
        engine = await thread.call(start)
    except Exception as error:
        if not isinstance(error, ValueError):
            logger.exception("cannot start")
        await socket.send(pack_events([CannotStart(str(error) or repr(error))]))
        await beating  # the frontend ends this process once it has read the reason
    gc.collect()
    gc.freeze()

    def send_note(note: StoreNote) -> None:
        socket.send(pack_events([note]))  # it has no high-water mark, so this never waits

    store = Store(config.store, config.store_max_gb, send_note) if config.store else None
    await socket.send(pack_events([engine.ready]))
    cpus = await thread.call(os.sched_getaffinity, 0)
    runner = engine.runner
    runner.threads = most_torch_threads(runner.model, runner.threads)
    following = follow_free_cores(runner.threads, cpus, partial(setattr, runner, "threads"))
    await asyncio.gather(beating, following, Core(engine, socket, thread, store).run())


class Core:
    """Passes commands to the scheduler, batches to the runner, and events back to the frontend."""

    def __init__(
        self, engine: Engine, socket: zmq.asyncio.Socket, thread: RunnerThread, store: Store | None = None
    ) -> None:
        self._validator = engine.validator
        self._scheduler = engine.scheduler
        self._compiler = GrammarCompiler(engine.scheduler, engine.validator.vocab_size, self._wake)
        self._runner = engine.runner
        self._schedules_ahead = engine.options.schedule_ahead
        self._socket = socket
        self._thread = thread
        self._wakeup = asyncio.Event()  # set when the scheduler may have something new to run
        self._connector: Connector | None = None
        if store and engine.store_keys:
            copier = Copier(engine.runner.model, engine.runner.cache)
            self._connector = Connector(store, engine.store_keys, copier, thread, self._settle)

    async def run(self) -> None:
        transfers = [self._connector.run()] if self._connector else []
        await asyncio.gather(*transfers, self._step_for_ever(), self._listen_for_ever())

    async def _step_for_ever(self) -> NoReturn:
        while True:
            self._wakeup.clear()
            if not await self._step():
                await self._wakeup.wait()

    async def _step(self) -> bool:
        batch = self._scheduler.schedule()
        await self._send_events()
        if not batch:
            return False
        if self._schedules_ahead:
            await self._run_ahead(batch)
        else:
            await self._complete(batch, await self._thread.call(self._runner.run, batch))
        return True

    async def _run_ahead(self, batch: Batch) -> None:
        """While the device runs one step, take in the step before it and schedule the step after it."""
        step = await self._thread.call(self._runner.launch, batch)
        while ahead := self._scheduler.schedule_ahead():
            result, step = await self._thread.call(self._runner.relay, step, ahead)
            await self._complete(batch, result)
            batch = ahead
        await self._complete(batch, await self._thread.call(self._runner.finish, step))

    async def _complete(self, batch: Batch, result: Result) -> None:
        self._scheduler.complete(batch, result)
        await self._send_events()

    async def _listen_for_ever(self) -> NoReturn:
        while True:
            await self._handle([frame.buffer for frame in await self._socket.recv_multipart(copy=False)])
            await self._wake()

    async def _settle(self, transfer: Transfer) -> None:
        self._scheduler.settle(transfer)
        await self._wake()

    async def _wake(self) -> None:
        self._wakeup.set()
        await self._send_events()

    async def _handle(self, frames: list[memoryview]) -> None:
        request_id = bytes(frames[0]).decode(errors="replace")
        try:
            command = unpack_command(frames[1:])
            if isinstance(command, Submit):
                self._validator.check_submit(command)
            elif isinstance(command, Supply):
                self._validator.check_pixels(command.pixels)
        except ValueError as error:
            logger.warning("refused a message: %r", str(error))
            self._scheduler.fail(request_id, str(error))
            return
        match command:
            case Submit():
                self._compiler.submit(request_id, command)
            case Supply():
                self._scheduler.supply(request_id, command.pixels)
            case Abort():
                self._compiler.abort(request_id)
            case Inspect():
                if command.flush and self._connector:
                    await self._connector.flush()
                self._scheduler.report(request_id)
            case Vocabulary():
                self._compiler.grammars.vocabulary = command
                self._scheduler.set_end_tokens(command.end_tokens)

    async def _send_events(self) -> None:
        if self._connector:
            self._connector.send(self._scheduler.take_transfers())
        if events := self._scheduler.take_events():
            await self._socket.send(pack_events(events))
