"""OpenAI's chat messages, read into the pipeline's own."""

from typing import Any, ClassVar

from foveal.api.reader import Fields, Reader
from foveal.errors import RequestError, quoted
from foveal.media.item import MediaPart
from foveal.template import Message

# Templates print the role as it is, so it is never the caller's own text.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class _Message(Fields, frozen=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "audio": (),
        "function_call": (),
        "tool_calls": ([],),
    }
    ignored = frozenset({"annotations", "refusal", "tool_call_id"})

    role: str
    content: str | list[Any] | None = None
    name: str | None = None


class _TextPart(Fields, frozen=True):
    type: str
    text: str


class _ImagePart(Fields, frozen=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"mm_processor_kwargs": ({},), "uuid": ()}

    type: str
    image_url: str | dict[str, Any]


class _ImageUrl(Fields, frozen=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"detail": ("auto", "high")}

    url: str


def read_messages(reader: Reader, values: list[Any]) -> tuple[Message, ...]:
    if not values:
        raise RequestError("messages is empty; send at least one", "messages")
    return tuple(_read_message(reader, value, f"messages[{index}]") for index, value in enumerate(values))


def _read_message(reader: Reader, value: object, path: str) -> Message:
    message = reader.read(_Message, value, path)
    if message.role not in _ROLES:
        problem = f"is {quoted(message.role)}, but must be one of {', '.join(_ROLES)}"
        raise RequestError(f"{path}.role {problem}", f"{path}.role")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{path}.content is required", f"{path}.content")
    content = message.content if isinstance(message.content, list) else [message.content or ""]
    parts = tuple(_read_part(reader, part, f"{path}.content[{index}]") for index, part in enumerate(content))
    return Message(_ROLES[message.role], parts, message.name)


def _read_part(reader: Reader, value: object, path: str) -> str | MediaPart:
    if isinstance(value, str):
        return value
    kind = value.get("type") if isinstance(value, dict) else "text"
    if kind == "text":
        return reader.read(_TextPart, value, path).text
    if kind != "image_url":
        raise RequestError(f"{path}.type is {quoted(kind)}, but must be text or image_url", f"{path}.type")
    source, path = reader.read(_ImagePart, value, path).image_url, f"{path}.image_url"
    return MediaPart(
        "image", source if isinstance(source, str) else reader.read(_ImageUrl, source, path).url, path
    )
