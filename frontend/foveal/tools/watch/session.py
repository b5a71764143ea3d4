"""Send frames over `/v1/realtime`, and print an answer whenever one is due."""

import base64
import contextlib
import io
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from PIL import Image
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.typing import Subprotocol

from foveal.errors import ChatError
from foveal.server.upgrades import KEY_PROTOCOL, REALTIME_PATH
from foveal.tools.chat.connection import Connection
from foveal.tools.chat.session import for_terminal
from foveal.tools.watch.source import Frame

Json = dict[str, Any]

_QUALITY = 90
_ROUNDING = 1e-6


def watch(
    connection: Connection, settings: Json, frames: Iterable[Frame], question: str, every: float | None
) -> None:
    """Ask about the first frame, and then every so many seconds or else at each change."""
    with _opened(connection) as session:
        session.update(settings | {"model": connection.model, "drop_unchanged_frames": not every})
        asked = -1
        for frame in frames:
            has_changed = session.add(frame)
            period = int(frame.seconds / every + _ROUNDING) if every else asked + has_changed
            if period > asked:
                print(f"[{frame.time}] {' '.join(for_terminal(session.ask(question)).split())}", flush=True)
                asked = period


class _Session:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._frames: dict[str, None] = {}  # the ids of those in the server's window
        self._warned: set[str] = set()

    def update(self, settings: Json) -> None:
        self._send("session.update", session=settings)
        self._until("session.updated")

    def add(self, frame: Frame) -> bool:
        """Wait until the server has read the frame, and return whether it differs from the one before."""
        Image.fromarray(frame.pixels).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        self._send("conversation.item.create", item=_message({"type": "input_image", "image_url": url}))
        self._frames[name := self._until("conversation.item.added")["item"]["id"]] = None
        while name in self._frames:
            if read := self._until("conversation.item.done", "conversation.item.deleted").get("frames"):
                return any(tile["changed"] for tile in read[0]["tiles"]) or not read[0]["tiles"]
        return False

    def ask(self, question: str) -> str:
        """Ask about the frames. The answer stays out of the conversation, so it cannot sway the next."""
        items = [{"type": "item_reference", "id": name} for name in self._frames]
        asked = _message({"type": "input_text", "text": question})
        self._send("response.create", response={"conversation": "none", "input": [*items, asked]})
        output = self._until("response.done")["response"]["output"]
        return "".join(part["text"] for item in output for part in item.get("content", ()))

    def _send(self, kind: str, **fields: object) -> None:
        self._socket.send(json.dumps({"type": kind, **fields}))

    def _until(self, *kinds: str) -> Json:
        while True:
            event: Json = json.loads(self._socket.recv())
            for warning in set(event.get("warnings", ())) - self._warned:
                print(f"warning: {_in_our_words(warning)}", file=sys.stderr)
                self._warned.add(warning)
            if event["type"] == "error":
                raise ChatError(_in_our_words(event["error"]["message"]))
            if event["type"] == "conversation.item.deleted":
                self._frames.pop(event["item_id"], None)
            if event["type"] in kinds:
                return event


@contextlib.contextmanager
def _opened(connection: Connection) -> Iterator[_Session]:
    http = connection.http
    url = f"ws{str(http.base_url).removeprefix('http').rstrip('/')}{REALTIME_PATH}"
    # A key that is not ASCII cannot go in this client's headers.
    keys = (value.removeprefix(b"Bearer ") for name, value in http.headers.raw if name == b"authorization")
    protocols = [*map(Subprotocol, ("realtime", *(KEY_PROTOCOL + quote(key, safe="") for key in keys)))]
    try:
        with connect(url, subprotocols=protocols, proxy=None, compression=None, ping_timeout=None) as socket:
            yield _Session(socket)
    except BrokenPipeError:  # of the standard output
        raise
    except (WebSocketException, OSError) as error:
        raise ChatError(f"the connection to the server failed: {error}") from error


def _message(part: Json) -> Json:
    return {"type": "message", "role": "user", "content": [part]}


def _in_our_words(message: str) -> str:
    return for_terminal(message).replace("item.content[0].image_url", "the frame").replace("session.", "")
