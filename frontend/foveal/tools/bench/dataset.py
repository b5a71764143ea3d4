"""Read a user's requests from a JSONL file of chat bodies, or from an OpenAI batch file."""

import base64
import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from foveal.errors import BenchError, quoted
from foveal.tools.bench.originals import Original, read_original
from foveal.tools.bench.terminal import printable, warn
from foveal.tools.bench.traffic import WARM_UP_TRIES, Json, Request

_ROUTE = "/v1/chat/completions"
_MEDIA = ("image_url", "video_url", "audio_url", "input_audio")


@dataclass(frozen=True)
class Dataset:
    """Sends the lines in order, and starts again if more requests are wanted.

    Each pass is new to a server's caches: it adds a random tag before the first message's text, and uses new
    copies of the inline images. Whatever the lines share in the file, they still share within a pass.
    """

    bodies: Sequence[Json]
    originals: Mapping[str, Original]  # by data URL
    count: int
    verbatim: bool

    def warm_ups(self, salt: int) -> list[Request]:
        if self.verbatim:  # warming up with a line would put it in the cache before it is timed
            hello = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 8}
            return [Request(hello, None)] * WARM_UP_TRIES
        return list(islice(self._pass(salt, 0), WARM_UP_TRIES))

    def requests(self, salt: int) -> Iterator[Request]:
        for number, start in enumerate(range(0, self.count, len(self.bodies)), 1):
            yield from islice(self._pass(salt, number), self.count - start)

    def _pass(self, salt: int, number: int) -> Iterator[Request]:
        random = np.random.default_rng([salt, number])
        tag, copies, seen = f"{random.integers(10**8):08d}", dict[str, str](), set[object]()
        for body in map(copy.deepcopy, self.bodies):
            names = [_names(part) for part in _media(body)]
            repeated = all(seen & aliases for aliases in names) if names else None
            seen.update(*names)
            if not self.verbatim:
                self._renew(body, tag, copies, random)
            yield Request(body, repeated)

    def _renew(self, body: Json, tag: str, copies: dict[str, str], random: np.random.Generator) -> None:
        for part in _media(body):
            if part.get("uuid"):  # a server may use it as the content's hash
                part["uuid"] = f"{part['uuid']}-{tag}"
            if url := _inline_image(part):
                copies[url] = copies.get(url) or self.originals[url].new_copy(random)
                image = part["image_url"]
                part["image_url"] = image | {"url": copies[url]} if isinstance(image, dict) else copies[url]
        first = body["messages"][0]
        if isinstance(content := first.get("content"), list):
            content.insert(0, {"type": "text", "text": f"{tag}. "})
        else:
            first["content"] = f"{tag}. {content or ''}"


def read_dataset(path: Path, count: int | None, verbatim: bool) -> Dataset:
    bodies: list[Json] = []
    originals: dict[str, Original] = {}
    unchanged = []
    for where, line in _lines(path):
        try:
            body = _body(line)
            if len(bodies) == count:
                continue
            bodies.append(body)
            for part in () if verbatim else _media(body):
                if url := _inline_image(part):
                    originals[url] = originals.get(url) or read_original(_bytes(url), f"{where}: an image")
                elif any(map(part.get, _MEDIA)):
                    unchanged.append(where)
        except (ValueError, RecursionError) as error:
            raise BenchError(f"{where}: {error}") from error
    if not bodies:
        raise BenchError(f"--dataset-path: {printable(path)} has no requests")
    if unchanged:
        warn(
            f"{unchanged[0]}: only inline images can be made new. Media that are sent as they are, "
            f"and that a server may have cached: {len(unchanged)}"
        )
    return Dataset(bodies, originals, count or len(bodies), verbatim)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BenchError(f"--dataset-path: cannot read {printable(path)}: {reason}") from error
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip("\ufeff \t\r"):
            yield f"{printable(path)}:{number}", line


def _body(line: str) -> Json:
    try:
        body = msgspec.json.decode(line)
    except UnicodeError as error:
        raise ValueError("it is not UTF-8 text") from error
    if isinstance(body, dict) and "body" in body:
        if body.get("url", _ROUTE) != _ROUTE:
            raise ValueError(f"url is {quoted(body['url'])}, but only {_ROUTE} can be measured")
        body = body["body"]
    messages = body.get("messages") if isinstance(body, dict) else None
    if not (messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError(
            'it has no list of messages; write {"messages": [...]} or {"body": {"messages": [...]}}'
        )
    for index, message in enumerate(messages):
        if not isinstance(content := message.get("content"), str | list | None):
            raise ValueError(f"messages[{index}].content is {quoted(content)}, but must be text or a list")
    if body.get("n") not in (None, 1):
        raise ValueError(f"n is {quoted(body['n'])}, but only one choice can be timed")
    return dict(body)


def _media(body: Json) -> list[Json]:
    contents = (message.get("content") for message in body["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, dict) and part.keys() & {*_MEDIA, "uuid"}]


def _source(media: object) -> object:
    return media.get("url") or media.get("data") if isinstance(media, dict) else media


def _names(part: Json) -> set[str]:
    """The URLs, data and uuid by which a server could recognise this part's media."""
    return {name for field in (*_MEDIA, "uuid") if isinstance(name := _source(part.get(field)), str)}


def _inline_image(part: Json) -> str | None:
    url = _source(part.get("image_url"))
    return url if isinstance(url, str) and url[:5].lower() == "data:" else None


def _bytes(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2] + "==")
    except ValueError as error:
        raise ValueError(f"an image's data URL is not base64: {error}") from error
