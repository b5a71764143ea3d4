"""What every chat protocol shares: the fields that shape a prompt, and the parts of a message."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.conversation import Conversation, Part
from foveal.inputs.prompt import Prompt
from foveal.inputs.template import RESERVED_VARIABLES
from foveal.media.item import MediaPart, Modality, check_uuid
from foveal.media.options import Level, OptionResolver
from foveal.media.sources.data_urls import Base64
from foveal.media.sources.reader import scheme_of
from foveal.server.reading.fields import Fields, Reader
from foveal.server.reading.json_body import JsonLimits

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
ANY_EFFORT = "auto"  # thinking is on, at no stated level


class PromptFields(Fields, frozen=True, kw_only=True):
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    def prompt(self, chat: Conversation, param: str, effort: str | None = None) -> Prompt:
        """`effort` is the protocol's own say on reasoning. `chat_template_kwargs` wins over it."""
        given = self.chat_template_kwargs or {}
        for name in RESERVED_VARIABLES.intersection(given):
            raise bad_request(f"chat_template_kwargs.{name}", "is reserved for the server's own use")
        thinking: dict[str, object] = {} if effort is None else {"enable_thinking": effort != "none"}
        if effort not in (None, "none", ANY_EFFORT):
            thinking["reasoning_effort"] = effort
        return Prompt(
            replace(chat, variables=thinking | given), param, self.add_special_tokens, self.cache_salt
        )


class _TextPart(Fields, frozen=True):
    ignored = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "type"})

    text: str | None = None
    refusal: str | None = None


class MediaExtensions(Fields, frozen=True):
    """Foveal's additions to a media part, beside its `type`."""

    uuid: Any = None
    mm_processor_kwargs: Any = None


class _MediaPart(MediaExtensions, frozen=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"file_id": ()}
    ignored = frozenset({"prompt_cache_breakpoint", "type"})

    image_url: str | dict[str, Any] | None = None
    video_url: str | dict[str, Any] | None = None
    audio_url: str | dict[str, Any] | None = None
    input_audio: dict[str, Any] | None = None
    image_pil: Any = None
    detail: Any = None


class _Url(Fields, frozen=True):
    url: str | None = None
    detail: Any = None


class _InlineSound(Fields, frozen=True):
    ignored = frozenset({"format"})  # the content decides

    data: str | None = None


def read_role(role: str, param: str) -> str:
    if role not in _ROLES:
        raise bad_request(param, f"is {quoted(role)}, but must be one of {', '.join(_ROLES)}")
    return _ROLES[role]


class PartReader:
    """Reads the contents of one request's messages, under its options."""

    def __init__(self, reader: Reader, book: OptionResolver, fields: PromptFields) -> None:
        self._reader, self._book = reader, book
        self._levels = book.read(
            fields.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown, media_io=fields.media_io_kwargs
        )
        self._arguments = JsonLimits()  # of all the tool calls together

    def parts(self, content: str | Sequence[object] | None, path: str) -> tuple[Part, ...]:
        """In OpenAI's shapes, of a chat or of a response."""
        listed = [content or ""] if content is None or isinstance(content, str) else content
        return tuple(self._part(part, f"{path}[{index}]") for index, part in enumerate(listed))

    def media(
        self,
        modality: Modality,
        source: object,
        param: str,
        beside: MediaExtensions,
        path: str,
        details: Sequence[Level] = (),
    ) -> MediaPart:
        """The part at `path`, whose `source` stands at `param`."""
        own = self._book.read(
            beside.mm_processor_kwargs, f"{path}.mm_processor_kwargs", self._reader.unknown, only=modality
        )
        uuid = check_uuid(beside.uuid, f"{path}.uuid")
        return self.with_options(MediaPart(modality, source, param, None, uuid, (*details, *own)))

    def with_options(self, part: MediaPart) -> MediaPart:
        """This request's, under the part's own."""
        return self._book.settle(part, [*self._levels, *part.option_levels])

    def call(self, call_id: str, name: str, arguments: object) -> dict[str, object]:
        """Templates expect the arguments as an object, and OpenAI's clients send them as JSON text."""
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # it then stays text, as it does past a limit
                self._arguments.feed_text(arguments)
                arguments = msgspec.json.decode(arguments or "{}")
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _part(self, value: object, path: str) -> Part:
        if isinstance(value, str):
            return value
        kind = _type_of(value)
        if isinstance(kind, str) and kind in _MEDIA_FIELDS:
            return self._media(self._reader.read(_MediaPart, value, path), *_MEDIA_FIELDS[kind], path)
        if not (isinstance(kind, str) and kind in _TEXT_FIELDS):
            kinds = "text, image_url, video_url, audio_url or input_audio"
            raise bad_request(f"{path}.type", f"is {quoted(kind)}, but must be {kinds}")
        text: str | None = getattr(self._reader.read(_TextPart, value, path), _TEXT_FIELDS[kind])
        if text is None:
            raise bad_request(f"{path}.{_TEXT_FIELDS[kind]}", "is required")
        return text

    def _media(self, part: _MediaPart, modality: Modality, field: str, path: str) -> MediaPart:
        source, param = getattr(part, field), f"{path}.{field}"
        levels = [self._book.read_detail(modality, part.detail, f"{path}.detail")]
        for other in {name for _, name in _MEDIA_FIELDS.values()} - {field}:
            if getattr(part, other) is not None:
                raise bad_request(
                    f"{path}.{other}", f"does not belong in this part, whose type takes {field}"
                )
        if field == "input_audio" and source is not None:
            data, required = self._reader.read(_InlineSound, source, param).data, f"{param}.data"
            source = data if not data or scheme_of(data) == "data" else Base64(data)
        elif isinstance(source, dict):
            url = self._reader.read(_Url, source, param)
            levels.append(self._book.read_detail(modality, url.detail, f"{param}.detail"))
            source, required = url.url, f"{param}.url"
        else:
            required = param
        source = None if isinstance(source, str) and not source else source
        if source is None and part.uuid is None:
            raise bad_request(required, "is required, unless the part has a uuid")
        return self.media(modality, source, param, part, path, levels)


def _type_of(part: object) -> object:
    """A part without `type` is what its field says."""
    if not isinstance(part, Mapping):
        return "text"  # reading it says what is wrong
    if part.get("type") is not None:
        return part["type"]
    return next((kind for kind in (*_MEDIA_FIELDS, *_TEXT_FIELDS) if kind in part), None)
