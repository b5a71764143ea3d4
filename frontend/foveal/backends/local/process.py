"""One engine process: starting it, talking to it, and noticing when it freezes or exits."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import zmq
from msgspec.structs import replace

from foveal.backends.local.engine_socket import EngineSocket
from foveal.backends.local.model_files import ModelFiles
from foveal.runtime.fork_server import Child, ForkServer
from foveal.runtime.tasks import abandon, first_of
from foveal_shared.config import EngineConfig, Launch
from foveal_shared.messages import Beat, CannotStart, Command, Event, Ready, RequestEvent, StoreNote
from foveal_shared.wire import open_socket, pack_command, unpack_events

EngineEvent = Ready | RequestEvent | StoreNote

_LOADING_FACTOR = 6  # setting up a device can block the interpreter, and so the heartbeat, for seconds
_LONGEST_TEMP_PATH = 64  # a socket's whole path must fit in 104 bytes
# torch's usual way to look for a GPU starts CUDA, which a forked process can then never use.
ENGINE_ENVIRONMENT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def engine_fork_server(config: EngineConfig) -> ForkServer:
    return ForkServer("foveal_engine", ENGINE_ENVIRONMENT, config.engine_timeout)


class Watchdog:
    """Judges heartbeats. It counts ticks, not seconds, so a frontend that was held up blames no engine."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._silence_allowed = config.engine_timeout * _LOADING_FACTOR
        self._silent = self._stalled = self._layers = 0

    def handle(self, event: Event) -> None:
        self._silent = 0
        if isinstance(event, Ready):
            self._silence_allowed = self._config.engine_timeout
        elif isinstance(event, Beat):
            self._stalled = self._stalled + 1 if event.working and event.layers == self._layers else 0
            self._layers = event.layers

    def tick(self) -> str | None:
        """Call this every `heartbeat_seconds`. Returns what is wrong with the engine, if anything is."""
        self._silent += 1
        period, stall = self._config.heartbeat_seconds, self._config.stall_timeout
        if self._silent * period > self._silence_allowed:
            return f"was silent for {self._silence_allowed:g} s (see --engine-timeout)"
        if self._stalled * period >= stall:
            return f"finished no layer for {stall:g} s (see --stall-timeout)"
        return None


class EngineProcess:
    def __init__(self, child: Child, socket: EngineSocket, config: EngineConfig, view: Path) -> None:
        """`view` is the folder of links that the engine loads in place of the model's own."""
        self.pid, self._view = child.process.pid, view
        self._child, self._socket, self._config = child, socket, config
        self._watchdog = Watchdog(config)
        self._has_served = False
        self.early_rows = 0  # the room in its encoder cache that is left for `EarlyEncoding`
        self._exit = asyncio.create_task(self._read_exit())

    def send(self, request_id: str, command: Command) -> None:
        self.send_frames(pack_command(request_id, command))

    def send_frames(self, frames: Sequence[bytes | memoryview]) -> None:
        """Send without waiting. If the engine is gone they are dropped, and its requests go to the next."""
        self._socket.send(frames)

    async def listen(self, handle: Callable[[EngineEvent], str | None]) -> str:
        """Pass the engine's events to `handle` until the engine fails, and return how it failed.

        `handle` can declare a failure too, by returning its reason.
        """
        return await first_of(self._socket.listen(partial(self._take, handle)), self._watch(), self._exited())

    async def end(self) -> None:
        """Kill the engine and wait for its exit, which frees the device for the next one."""
        self._socket.stop_listening()
        self._child.kill()
        try:
            await asyncio.wait([self._exit], timeout=self._config.engine_timeout)
        finally:
            abandon(self._exit)
            self._child.close()

    def _take(self, handle: Callable[[EngineEvent], str | None], frame: bytes) -> str | None:
        """Handle a frame of events. Returns why the engine cannot go on, if it cannot."""
        try:
            events = unpack_events(frame)
        except ValueError as error:  # it may have held a token, so no stream can go on from here
            return f"the engine process sent a frame that cannot be decoded: {error}"
        for event in events:
            self._watchdog.handle(event)
            self._has_served |= isinstance(event, Ready)
            if isinstance(event, CannotStart):
                return event.message.replace(str(self._view), self._config.model)
            if not isinstance(event, Beat) and (problem := handle(event)):
                return problem
        return None

    async def _watch(self) -> str:
        while (problem := self._watchdog.tick()) is None:  # noqa: ASYNC110
            await asyncio.sleep(self._config.heartbeat_seconds)
        return f"the engine process {problem}"

    async def _exited(self) -> str:
        return f"the engine process {await asyncio.shield(self._exit)}"

    async def _read_exit(self) -> str:
        try:
            status = await self._child.receive(int)
        except OSError:  # the fork server, which reports exit statuses, is gone too
            return "has ended"
        if status == -signal.SIGKILL and not self._has_served:
            cause = "was killed as it loaded, most likely for want of memory"
            return f"{cause}; free some, or take a smaller model"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"has exited with status {status}"


@contextlib.asynccontextmanager
async def spawn_engine(
    fork_server: ForkServer, launch: Launch, files: ModelFiles
) -> AsyncIterator[EngineProcess]:
    """Fork an engine. Each has a new socket, so no message for one can reach the next."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    with (
        # Only this user can enter the folder.
        TemporaryDirectory(prefix="foveal-", dir=_temp_folder(), ignore_cleanup_errors=True) as folder,
        open_socket(context) as socket,
    ):
        path = Path(folder, "engine")
        socket.bind(f"ipc://{path}")
        view = path.with_suffix(".model") / (files.folder.name or "model")
        await asyncio.to_thread(files.link_into, view)
        config = replace(launch.config, model=str(view))
        if files.draft:
            await asyncio.to_thread(files.draft.link_into, draft := path.with_suffix(".draft"))
            config = replace(config, speculative_config=replace(config.speculative_config, model=str(draft)))
        order = replace(launch, config=config, socket_path=str(path))
        child = await fork_server.fork(order)
        engine = EngineProcess(child, EngineSocket(socket), launch.config, view)
        try:
            yield engine
        finally:
            await engine.end()


def _temp_folder() -> str:
    """Choose the usual temporary folder, or /tmp if that is too long or has been removed."""
    usual = gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_TEMP_PATH and os.path.isdir(usual) else "/tmp"
