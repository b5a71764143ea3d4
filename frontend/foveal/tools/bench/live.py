"""Time a question over `/v1/realtime`, about frames that the server has had time to read."""

import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from foveal.errors import BenchError

Json = dict[str, Any]


async def takes_a_chat(socket: aiohttp.ClientWebSocketResponse, settings: Json) -> bool:
    """Send a chat's settings. llama.cpp refuses them, as it has the route only for transcription."""
    await socket.send_json({"type": "session.update", "session": settings})
    try:
        await _until(socket, "session.updated")
    except BenchError:
        return False
    return True


async def first_token_after(
    socket: aiohttp.ClientWebSocketResponse, frames: Sequence[Json], question: Json
) -> float:
    """Send the frames, and time the question's first token. Both are given as parts of a chat message."""
    for frame in frames:
        await _add(socket, {"type": "input_image", "image_url": frame["image_url"]["url"]})
        await _until(socket, "conversation.item.done")
    began = time.perf_counter()
    await _add(socket, {"type": "input_text", "text": question["text"]})
    await socket.send_json({"type": "response.create"})
    await _until(socket, "response.output_item.added", "response.done")
    return time.perf_counter() - began


async def _add(socket: aiohttp.ClientWebSocketResponse, part: Json) -> None:
    item = {"type": "message", "role": "user", "content": [part]}
    await socket.send_json({"type": "conversation.item.create", "item": item})


async def _until(socket: aiohttp.ClientWebSocketResponse, *kinds: str) -> None:
    async for message in socket:
        event = message.json() if message.type == aiohttp.WSMsgType.TEXT else {}
        if event.get("type") == "error":
            raise BenchError(f"live: the server sent an error: {event['error']!r}")
        if event.get("type") in kinds:
            return
    raise BenchError("live: the server hung up")
