"""The frontend's end of the engine's ZMQ socket, driven by callbacks.

pyzmq's asyncio socket costs more for each frame than all the rest of a token's way to its client, and the
frontend takes that time from the engine's cores.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import zmq

_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class EngineSocket:
    """ZMQ's descriptor signals only changes, and any call may consume a signal, so a poll follows each."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket, self._loop = socket, asyncio.get_running_loop()
        self._listener: tuple[Callable[[bytes], str | None], asyncio.Future[str]] | None = None
        self._poll_is_due = False

    def send(self, frames: Sequence[bytes | memoryview]) -> None:
        """Send without waiting. If no engine is connected, the frames are dropped."""
        with contextlib.suppress(zmq.Again):
            for frame in frames[:-1]:
                self._socket.send(frame, _MORE, copy=False)
            self._socket.send(frames[-1], _LAST, copy=False)
        self._poll_soon()

    async def listen(self, take: Callable[[bytes], str | None]) -> str:
        """Give each frame to `take`, until that returns a reason to stop."""
        outcome: asyncio.Future[str] = self._loop.create_future()
        self._listener = take, outcome
        self._loop.add_reader(self._socket.fileno(), self._poll)
        self._poll_soon()
        try:
            return await outcome
        finally:
            self.stop_listening()

    def stop_listening(self) -> None:
        """Call this before the socket closes, since its descriptor's number may then be reused."""
        if self._listener:
            self._listener = None
            self._loop.remove_reader(self._socket.fileno())

    def _poll_soon(self) -> None:
        if not self._poll_is_due:
            self._poll_is_due = True
            self._loop.call_soon(self._poll_scheduled)

    def _poll_scheduled(self) -> None:
        self._poll_is_due = False
        self._poll()

    def _poll(self) -> None:
        """Take one frame for each turn of the event loop, so that the readers of the tokens keep up."""
        if self._listener is None:
            return
        take, outcome = self._listener
        if outcome.done():
            return
        try:
            if not self._has_a_frame():
                return
            if (reason := take(self._socket.recv(_LAST))) is not None:
                outcome.set_result(reason)
            elif self._has_a_frame():
                self._poll_soon()
        except Exception as error:
            outcome.set_exception(error)

    def _has_a_frame(self) -> bool:
        return bool(int(self._socket.get(_EVENTS)) & _READABLE)
