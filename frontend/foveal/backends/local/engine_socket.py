"""The frontend's end of the engine's socket, driven by callbacks.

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
    """ZMQ's descriptor signals only a change, and any call on the socket may use that signal up."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket, self._loop = socket, asyncio.get_running_loop()
        self._listener: tuple[Callable[[bytes], str | None], asyncio.Future[str]] | None = None
        self._will_look = False

    def send(self, frames: Sequence[bytes | memoryview]) -> None:
        """Never waits. With no peer, the frames are dropped."""
        with contextlib.suppress(zmq.Again):
            for frame in frames[:-1]:
                self._socket.send(frame, _MORE, copy=False)
            self._socket.send(frames[-1], _LAST, copy=False)
        self._look_soon()

    async def listen(self, take: Callable[[bytes], str | None]) -> str:
        """Give each frame to `take`, until that returns a reason to stop."""
        outcome: asyncio.Future[str] = self._loop.create_future()
        self._listener = take, outcome
        self._loop.add_reader(self._socket.fileno(), self._look)
        self._look_soon()
        try:
            return await outcome
        finally:
            self.stop_listening()

    def stop_listening(self) -> None:
        """Call it before the socket closes, when its descriptor's number may pass to another."""
        if self._listener:
            self._listener = None
            self._loop.remove_reader(self._socket.fileno())

    def _look_soon(self) -> None:
        if not self._will_look:
            self._will_look = True
            self._loop.call_soon(self._look_as_promised)

    def _look_as_promised(self) -> None:
        self._will_look = False
        self._look()

    def _look(self) -> None:
        """One frame for each turn of the loop, so that those who read the tokens keep up."""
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
                self._look_soon()
        except Exception as error:
            outcome.set_exception(error)

    def _has_a_frame(self) -> bool:
        return bool(int(self._socket.get(_EVENTS)) & _READABLE)
