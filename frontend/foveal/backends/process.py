"""One engine process, and the socket to it."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec
import zmq
import zmq.asyncio

from foveal_shared.config import EngineConfig
from foveal_shared.messages import Command, Event
from foveal_shared.wire import open_socket, pack_command, unpack_events

_LONGEST_TEMP_PATH = 64  # a socket's whole path must fit in 104 bytes


@dataclass(frozen=True)
class EngineProcess:
    process: asyncio.subprocess.Process
    socket: zmq.asyncio.Socket

    def send(self, request_id: str, command: Command) -> None:
        """Never waits. If the engine is gone the command is dropped, and its exit tells the requests."""
        sent = self.socket.send_multipart(pack_command(request_id, command), zmq.DONTWAIT, copy=False)
        with contextlib.suppress(zmq.Again):
            asyncio.ensure_future(sent).result()

    async def receive(self) -> list[Event]:
        return unpack_events(await self.socket.recv())


@contextlib.asynccontextmanager
async def spawn_engine(config: EngineConfig) -> AsyncIterator[EngineProcess]:
    """The engine watches its standard input, so it also ends if this process is killed."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="foveal-", dir=parent) as folder,  # only its owner can enter
        open_socket(zmq.asyncio.Context.instance()) as socket,
    ):
        path = os.path.join(folder, "engine")
        socket.bind(f"ipc://{path}")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "foveal_engine", path, msgspec.json.encode(config)),
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the frontend's to handle
        )
        try:
            yield EngineProcess(process, socket)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
