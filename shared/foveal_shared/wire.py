"""How messages become ZMQ frames.

A command is `[request id, body, pixels...]`. The id has its own frame so that a body which cannot be
decoded still gets an answer, and pixels have theirs so that they are never copied into a body.
Events go the other way as one frame that holds a list.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import zmq
from msgspec.structs import replace

from foveal_shared.messages import Command, Event, Submit, Supply

S = TypeVar("S", bound=zmq.Socket[Any])

_NO_DATA = memoryview(b"")
_encoder = msgspec.msgpack.Encoder()
_commands = msgspec.msgpack.Decoder(Command)
_events = msgspec.msgpack.Decoder(list[Event])


def open_socket(context: zmq.Context[S]) -> S:
    """Open one end of the engine's socket. It accepts one peer, so no third process can read or write.

    It has no high-water mark, because a full queue would block an event loop that must stay responsive.
    """
    socket = context.socket(zmq.PAIR)
    socket.hwm = 0
    socket.linger = 0
    return socket


def pack_command(request_id: str, command: Command) -> list[bytes | memoryview]:
    data: list[memoryview] = []
    if isinstance(command, Submit | Supply):
        data = [pixels.data for pixels in command.pixels]
        command = replace(command, pixels=tuple(replace(pixels, data=_NO_DATA) for pixels in command.pixels))
    return [request_id.encode(), _encoder.encode(command), *data]


def unpack_command(frames: Sequence[memoryview]) -> Command:
    """Read the frames after the id. Raises `ValueError` when they are not a command."""
    if not frames:
        raise ValueError("the message has no body")
    body, *data = frames
    try:
        command: Command = _commands.decode(body)
    except (msgspec.DecodeError, MemoryError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the message cannot be decoded: {error}") from error
    if not isinstance(command, Submit | Supply):
        return command
    if len(data) != len(command.pixels):
        raise ValueError(f"the message announces {len(command.pixels)} pixel frames, but has {len(data)}")
    pixels = tuple(replace(header, data=frame) for header, frame in zip(command.pixels, data, strict=True))
    return replace(command, pixels=pixels)


def pack_events(events: Sequence[Event]) -> bytes:
    return _encoder.encode(events)


def unpack_events(frame: bytes) -> list[Event]:
    return _events.decode(frame)
