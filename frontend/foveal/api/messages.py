"""OpenAI's chat messages, read into the pipeline's own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from foveal.api.json_shape import JsonGauge
from foveal.api.reader import Fields, Reader
from foveal.errors import mistake, quoted
from foveal.media.item import MediaPart, Modality, check_uuid
from foveal.media.options import Level, OptionBook
from foveal.media.sources import scheme_of
from foveal.prompt import Prompt
from foveal.template import Conversation, Message

# Templates print the role as it is, so it is never the caller's own text.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# A part's type, and the field that holds its content.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_FIELDS: dict[str, tuple[Modality, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image_pil": ("image", "image_pil"),  # from Python
    "video_url": ("video", "video_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
}


class ChatFields(Fields, frozen=True, kw_only=True):
    """What shapes a chat's prompt, on every route and in Python."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "documents": ([],),
        "functions": ([],),
        "tools": ([],),
    }

    messages: list[Any]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None


class _Message(Fields, frozen=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"audio": (), "function_call": ()}
    ignored = frozenset({"annotations", "refusal"})

    role: str
    content: str | list[Any] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None


class _ToolCall(Fields, frozen=True):
    ignored = frozenset({"index", "type"})

    function: dict[str, Any]
    id: str = ""


class _Function(Fields, frozen=True):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _TextPart(Fields, frozen=True):
    ignored = frozenset({"annotations", "type"})

    text: str | None = None
    refusal: str | None = None


class _MediaPart(Fields, frozen=True):
    ignored = frozenset({"type"})

    image_url: str | dict[str, Any] | None = None
    video_url: str | dict[str, Any] | None = None
    audio_url: str | dict[str, Any] | None = None
    input_audio: dict[str, Any] | None = None
    image_pil: Any = None
    uuid: Any = None
    detail: Any = None
    mm_processor_kwargs: Any = None


class _Url(Fields, frozen=True):
    url: str | None = None
    detail: Any = None


class _InlineSound(Fields, frozen=True):
    ignored = frozenset({"format"})  # the content decides

    data: str | None = None


def read_chat(reader: Reader, book: OptionBook, chat: ChatFields, param: str = "messages") -> Prompt:
    if not chat.messages:
        raise mistake(param, "is empty; send at least one")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise mistake("continue_final_message", "needs add_generation_prompt to be false")
    levels = book.read(
        chat.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown, media_io=chat.media_io_kwargs
    )
    read = _MessageReader(reader, book, levels).message
    messages = tuple(read(value, f"{param}[{index}]") for index, value in enumerate(chat.messages))
    new_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
    conversation = Conversation(messages, new_turn, chat.continue_final_message)
    return Prompt(conversation, param, chat.add_special_tokens, chat.cache_salt)


class _MessageReader:
    def __init__(self, reader: Reader, book: OptionBook, levels: Sequence[Level]) -> None:
        self._reader, self._book, self._levels = reader, book, levels
        self._arguments = JsonGauge()  # of all the tool calls together

    def message(self, value: object, path: str) -> Message:
        message = self._reader.read(_Message, value, path)
        if message.role not in _ROLES:
            raise mistake(
                f"{path}.role", f"is {quoted(message.role)}, but must be one of {', '.join(_ROLES)}"
            )
        if message.content is None and message.role != "assistant":
            raise mistake(f"{path}.content", "is required")
        content = message.content if isinstance(message.content, list) else [message.content or ""]
        parts = tuple(self._part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
        calls = [
            self._call(call, f"{path}.tool_calls[{n}]") for n, call in enumerate(message.tool_calls or ())
        ]
        extras = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls or None}
        return Message(_ROLES[message.role], parts, {k: v for k, v in extras.items() if v is not None})

    def _call(self, value: object, path: str) -> dict[str, object]:
        """Templates expect the arguments as an object, and OpenAI's clients send them as JSON text."""
        call = self._reader.read(_ToolCall, value, path)
        function = self._reader.read(_Function, call.function, f"{path}.function")
        arguments = function.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # it then stays text, as it does past a limit
                self._arguments.feed_text(arguments)
                arguments = msgspec.json.decode(arguments or "{}")
        return {
            "id": call.id,
            "type": "function",
            "function": {"name": function.name, "arguments": arguments},
        }

    def _part(self, value: object, path: str) -> str | MediaPart:
        if isinstance(value, str):
            return value
        kind = _type_of(value)
        if isinstance(kind, str) and kind in _MEDIA_FIELDS:
            return self._media(self._reader.read(_MediaPart, value, path), *_MEDIA_FIELDS[kind], path)
        if not (isinstance(kind, str) and kind in _TEXT_FIELDS):
            kinds = "text, image_url, video_url, audio_url or input_audio"
            raise mistake(f"{path}.type", f"is {quoted(kind)}, but must be {kinds}")
        text: str | None = getattr(self._reader.read(_TextPart, value, path), _TEXT_FIELDS[kind])
        if text is None:
            raise mistake(f"{path}.{_TEXT_FIELDS[kind]}", "is required")
        return text

    def _media(self, part: _MediaPart, modality: Modality, field: str, path: str) -> MediaPart:
        source, param = getattr(part, field), f"{path}.{field}"
        levels = [*self._levels, self._book.read_detail(modality, part.detail, f"{path}.detail")]
        for other in {name for _, name in _MEDIA_FIELDS.values()} - {field}:
            if getattr(part, other) is not None:
                raise mistake(f"{path}.{other}", f"does not belong in this part, whose type takes {field}")
        if field == "input_audio" and source is not None:
            data, required = self._reader.read(_InlineSound, source, param).data, f"{param}.data"
            source = data if not data or scheme_of(data) == "data" else f"data:;base64,{data}"
        elif isinstance(source, dict):
            url = self._reader.read(_Url, source, param)
            levels.append(self._book.read_detail(modality, url.detail, f"{param}.detail"))
            source, required = url.url, f"{param}.url"
        else:
            required = param
        uuid = check_uuid(part.uuid, f"{path}.uuid")
        source = None if isinstance(source, str) and not source else source
        if source is None and uuid is None:
            raise mistake(required, "is required, unless the part has a uuid")
        own = f"{path}.mm_processor_kwargs"
        levels += self._book.read(part.mm_processor_kwargs, own, self._reader.unknown, only=modality)
        return MediaPart(modality, source, param, self._book.resolve(modality, levels, param), uuid)


def _type_of(part: object) -> object:
    """A part without `type` is what its field says."""
    if not isinstance(part, Mapping):
        return "text"  # reading it says what is wrong
    if part.get("type") is not None:
        return part["type"]
    return next((kind for kind in (*_MEDIA_FIELDS, *_TEXT_FIELDS) if kind in part), None)
