"""Start a fork server, and order children from it. `foveal_shared.forks` has the server's side."""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import psutil

from foveal_shared import forks

_IMPORT_SECONDS = 600
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class ForkError(Exception):
    """No child could be started. The message completes a sentence that starts with the child's name."""


class Child:
    """A forked process, and the socket to it."""

    # Set once the child has sent its pid. Unlike a pid, it never comes to mean another process.
    process: psutil.Process

    def __init__(self, link: socket.socket) -> None:
        self.link, self._loop = link, asyncio.get_running_loop()
        link.setblocking(False)

    @property
    def has_ended(self) -> bool:
        try:
            return not self.link.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    async def receive(self, kind: Any) -> Any:
        """Wait for the child's next message. Raises `ConnectionError` if the child has ended."""
        readable = asyncio.Event()
        self._loop.add_reader(self.link.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._stop_reading()
        packet = forks.receive(self.link)
        if isinstance(packet.body, bytes):
            return packet.decode(kind)
        return await asyncio.to_thread(packet.decode, kind)  # copying it would hold up the event loop

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()

    def close(self) -> None:
        """Kill the child, and close the socket."""
        self.kill()
        self._stop_reading()
        self.link.close()

    def _stop_reading(self) -> None:
        if self.link.fileno() >= 0:
            self._loop.remove_reader(self.link.fileno())


class ForkServer:
    """Runs `python -m module`. If that process has died or frozen, the next order replaces it."""

    def __init__(self, module: str, environment: Mapping[str, str], fork_seconds: float) -> None:
        self._module, self._environment = module, environment
        self._fork_seconds = fork_seconds
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._warm = False  # it has finished its imports

    def start(self) -> socket.socket:
        """Start the server unless it runs, and return the socket that takes its orders."""
        if self._running and self._running[0].poll() is not None:
            self.close()
        if self._running is None:
            control, theirs = forks.socket_pair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module],
                    stdin=theirs.fileno(),
                    env={**os.environ, **self._environment},
                    start_new_session=True,  # the frontend handles Ctrl-C
                )
            self._running = process, control
        return self._running[1]

    def close(self) -> None:
        if self._running:
            (process, control), self._running, self._warm = self._running, None, False
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the server and its children
                process.wait()
            control.close()

    async def fork(self, order: object = None) -> Child:
        """Start a child, which is given `order`. Raises `ForkError`."""
        was_warm, running = self._warm, self._running
        try:
            return await self._order(order)
        except ForkError as error:
            # Replacing the server ends its children, and does not help if this process lacks resources.
            if not was_warm or getattr(error.__cause__, "errno", None) in _SHORTAGES:
                raise
        if self._running is running:
            self.close()
        return await self._order(order)

    async def _order(self, order: object) -> Child:
        with contextlib.ExitStack() as on_failure:
            try:
                ours, theirs = forks.socket_pair()
                child = Child(ours)
                on_failure.callback(ours.close)
                with theirs:
                    forks.send(self.start(), order, theirs.fileno())
                async with asyncio.timeout(self._fork_seconds if self._warm else _IMPORT_SECONDS):
                    child.process = psutil.Process(await child.receive(int))
            except (ConnectionError, psutil.NoSuchProcess) as error:
                raise ForkError("ended as it began; the log has the details") from error
            except OSError as error:
                raise ForkError(f"could not be forked: {str(error) or 'it took too long'}") from error
            on_failure.pop_all()
        self._warm = True
        return child
