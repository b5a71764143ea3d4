"""The handle on a nursery: a process that has imported slow libraries once, and forks children on order.

The engine's spare is one, and the media workers come from another. An order carries one end of a socket
pair, on which the child first writes its pid. A nursery ends its children when its own socket closes.
"""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from foveal_shared.forks import NUMBER_BYTES, unpack_number

_IMPORT_SECONDS = 600
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class NoChild(Exception):
    """The message completes a sentence that starts with the child's name."""


@dataclass(frozen=True)
class Child:
    process: psutil.Process  # it knows when its pid has passed to another
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def read_number(self) -> int:
        return unpack_number(await self.reader.readexactly(NUMBER_BYTES))

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()


class ForkServer:
    """One that has died or frozen is replaced at the next order. Its children do not depend on it."""

    def __init__(self, module: str, environment: Mapping[str, str], fork_seconds: float) -> None:
        self._module, self._environment = module, environment
        self._fork_seconds = fork_seconds
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._warm = False

    def start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._running and self._running[0].poll() is not None:
            self.close()
        if self._running is None:
            control, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module],
                    stdin=theirs.fileno(),
                    env={**os.environ, **self._environment},
                    start_new_session=True,  # Ctrl-C is the frontend's to handle
                )
            self._running = process, control
        return self._running

    def close(self) -> None:
        if self._running:
            (process, control), self._running, self._warm = self._running, None, False
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its own group: itself and its children
                process.wait()
            control.close()

    async def fork(self, order: bytes = b"+") -> Child:
        """Raises `NoChild`."""
        was_warm, running = self._warm, self._running
        try:
            return await self._order(order)
        except NoChild as error:
            # Replacing it ends its children, and is no cure for a shortage in this process.
            if not was_warm or getattr(error.__cause__, "errno", None) in _SHORTAGES:
                raise
        if self._running is running:
            self.close()
        return await self._order(order)

    async def _order(self, order: bytes) -> Child:
        with contextlib.ExitStack() as unless_it_works:
            try:
                ours, theirs = socket.socketpair()
                with theirs:
                    reader, writer = await asyncio.open_unix_connection(sock=ours, limit=2**24)
                    unless_it_works.callback(writer.close)
                    socket.send_fds(self.start()[1], [order], [theirs.fileno()])
                async with asyncio.timeout(self._fork_seconds if self._warm else _IMPORT_SECONDS):
                    pid = unpack_number(await reader.readexactly(NUMBER_BYTES))
                child = Child(psutil.Process(pid), reader, writer)
            except (asyncio.IncompleteReadError, psutil.NoSuchProcess) as error:
                raise NoChild("ended as it began; the log has the details") from error
            except OSError as error:
                raise NoChild(f"could not be forked: {str(error) or 'it took too long'}") from error
            unless_it_works.pop_all()
        self._warm = True
        return child
