"""What every chat protocol shares: the fields that shape a prompt, and the parts of a message."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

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
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.json_body import JsonLimits

# Templates print the role unescaped, so it must be one of these values and never the caller's text.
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

_BUDGET = "The media budget: max_pixels, fps, num_frames, or a key of the model's processor, such as size."
ProcessorOptions = Annotated[Any, msgspec.Meta(description=_BUDGET, extra_json_schema={"type": "object"})]


class PromptFields(Fields, frozen=True, kw_only=True):
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: ProcessorOptions = None
    media_io_kwargs: Any = None

    def prompt(self, chat: Conversation, param: str, effort: str | None = None) -> Prompt:
        """Build the prompt. `effort` is the protocol's reasoning effort; `chat_template_kwargs` wins."""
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
    ignored = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text", "refusal"] | None = None
    text: str | None = None
    refusal: str | None = None


class _Url(Fields, frozen=True):
    url: str | None = None
    detail: Any = None


class _InlineSound(Fields, frozen=True):
    ignored = frozenset({"format"})  # the format is read from the data

    data: str | None = None


class MediaExtensions(Fields, frozen=True):
    """The fields that Foveal adds to a media part, in every protocol."""

    uuid: Any = None
    mm_processor_kwargs: ProcessorOptions = None


_MediaType = Literal["image_url", "input_image", "image_pil", "video_url", "audio_url", "input_audio"]
_Source = str | Annotated[dict[str, Any], read_as(_Url)] | None


class _MediaPart(MediaExtensions, frozen=True):
    unsupported: ClassVar[Unsupported] = {"file_id": ()}
    ignored = frozenset({"prompt_cache_breakpoint"})

    type: _MediaType | None = None
    image_url: _Source = None
    video_url: _Source = None
    audio_url: _Source = None
    input_audio: Annotated[dict[str, Any], read_as(_InlineSound)] | None = None
    image_pil: Any = None
    detail: Any = None


Content = str | list[Annotated[Any, read_as(_TextPart, _MediaPart)]]


def read_role(role: str, param: str) -> str:
    if role not in _ROLES:
        raise bad_request(param, f"is {quoted(role)}, but must be one of {', '.join(_ROLES)}")
    return _ROLES[role]


class PartReader:
    """Reads the contents of one request's messages, and applies its media options to them."""

    def __init__(self, reader: Reader, options: OptionResolver, fields: PromptFields) -> None:
        self._reader, self._options = reader, options
        self._levels = options.read(
            fields.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown, media_io=fields.media_io_kwargs
        )
        self._arguments = JsonLimits()  # of all the tool calls together

    def parts(self, content: str | Sequence[object] | None, path: str) -> tuple[Part, ...]:
        """Read a message's content, in the shapes of OpenAI's chats and responses."""
        listed = [content or ""] if content is None or isinstance(content, str) else content
        return tuple(self._part(part, f"{path}[{index}]") for index, part in enumerate(listed))

    def media(
        self,
        modality: Modality,
        source: object,
        param: str,
        fields: MediaExtensions,
        path: str,
        details: Sequence[Level] = (),
    ) -> MediaPart:
        """Build the media part at `path`. `param` is the path of its `source`."""
        levels = self._options.read(
            fields.mm_processor_kwargs, f"{path}.mm_processor_kwargs", self._reader.unknown, only=modality
        )
        uuid = check_uuid(fields.uuid, f"{path}.uuid")
        return self.with_options(MediaPart(modality, source, param, None, uuid, (*details, *levels)))

    def with_options(self, part: MediaPart) -> MediaPart:
        """Apply the request's options to a part. Those of the part itself win."""
        return self._options.settle(part, [*self._levels, *part.option_levels])

    def call(self, call_id: str, name: str, arguments: object) -> dict[str, object]:
        """Build a tool call for the template, which wants an object where OpenAI's clients send JSON text."""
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
        levels = [self._options.read_detail(modality, part.detail, f"{path}.detail")]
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
            levels.append(self._options.read_detail(modality, url.detail, f"{param}.detail"))
            source, required = url.url, f"{param}.url"
        else:
            required = param
        source = None if isinstance(source, str) and not source else source
        if source is None and part.uuid is None:
            raise bad_request(required, "is required, unless the part has a uuid")
        return self.media(modality, source, param, part, path, levels)


def _type_of(part: object) -> object:
    """Return a part's `type`. If it has none, infer one from its fields."""
    if not isinstance(part, Mapping):
        return "text"  # reading it as text then raises the right error
    if part.get("type") is not None:
        return part["type"]
    return next((kind for kind in (*_MEDIA_FIELDS, *_TEXT_FIELDS) if kind in part), None)
