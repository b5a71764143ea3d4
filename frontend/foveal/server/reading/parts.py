"""What every chat protocol shares: the fields that shape a prompt, and the parts of a message."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.inputs.prompt import Prompt
from foveal.inputs.template import RESERVED_VARIABLES
from foveal.media.item import MediaPart, check_uuid, modality_of
from foveal.media.resolver import OptionResolver
from foveal.server.reading.fields import Fields, Reader, read_as
from foveal.server.reading.json_body import JsonLimits, decode_json
from foveal.server.reading.media_parts import (
    SHAPES,
    FilePart,
    Given,
    MediaExtensions,
    PlainPart,
    ProcessorOptions,
    UrlPart,
)

# Templates print the role unescaped, so it must be one of these values and never the caller's text.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# A part's type, and the field that holds its content.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
PART_TYPES = "text, image_url, file, video_url, audio_url or input_audio"  # of a chat, for errors
ANY_EFFORT = "auto"  # thinking is on, at no stated level

# Claude Code puts a line before its system prompt that differs in each request.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:.*\n*")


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
        messages = (*_without_billing(chat.messages[0]), *chat.messages[1:]) or chat.messages
        return Prompt(
            replace(chat, messages=messages, variables=thinking | given),
            param,
            self.add_special_tokens,
            self.cache_salt,
        )


def _without_billing(first: Message) -> list[Message]:
    text = first.parts[0] if first.role == "system" and first.parts else None
    if not (isinstance(text, str) and (line := _BILLING_LINE.match(text))):
        return [first]
    parts = tuple(filter(None, (text[line.end() :], *first.parts[1:])))
    return [replace(first, parts=parts)] if parts else []


class _TextPart(Fields, frozen=True):
    ignored = frozenset({"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text", "refusal"] | None = None
    text: str | None = None
    refusal: str | None = None


Content = str | list[Annotated[Any, read_as(_TextPart, UrlPart, FilePart, PlainPart)]]


def read_role(role: str, param: str) -> str:
    if role not in _ROLES:
        raise bad_request(param, f"is {quoted(role)}, but must be one of {', '.join(_ROLES)}")
    return _ROLES[role]


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, object]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class PartReader:
    """Reads the contents of one request's messages, and applies its media options to them."""

    def __init__(
        self, reader: Reader, options: OptionResolver, fields: PromptFields, part_types: str
    ) -> None:
        """`part_types` lists those of the request's protocol, for errors."""
        self._reader, self._options, self._part_types = reader, options, part_types
        self._levels = options.read(
            fields.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown, media_io=fields.media_io_kwargs
        )
        self._arguments = JsonLimits()  # of all the tool calls together

    def parts(self, content: str | Sequence[object] | None, path: str) -> tuple[Part, ...]:
        """Read a message's content, in the shapes of OpenAI's chats and responses."""
        listed = [content or ""] if content is None or isinstance(content, str) else content
        return tuple(self._part(part, f"{path}[{index}]") for index, part in enumerate(listed))

    def media(self, given: Given, fields: MediaExtensions | FilePart, path: str) -> MediaPart:
        """Build the media part at `path`."""
        if given.source is None and fields.uuid is None:
            raise bad_request(given.required, "is required, unless the part has a uuid")
        modality, unknown = modality_of(given.kind), self._reader.unknown
        beside = self._options.read_beside(modality, given.options, unknown)
        levels = self._options.read(
            fields.mm_processor_kwargs, f"{path}.mm_processor_kwargs", unknown, only=modality
        )
        uuid, stated = check_uuid(fields.uuid, f"{path}.uuid"), (beside, *levels)
        part = MediaPart(
            modality, given.source, given.param, None, uuid, stated, is_document=given.kind == "document"
        )
        return self.with_options(part)

    def with_options(self, part: MediaPart) -> MediaPart:
        """Apply the request's options to a part. Those of the part itself win."""
        return self._options.settle(part, [*self._levels, *part.option_levels])

    def call(self, call_id: str, name: str, arguments: object) -> dict[str, object]:
        """Build a tool call for the template, which wants an object where OpenAI's clients send JSON text."""
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # it then stays text, as it does past a limit
                self._arguments.feed_text(arguments)
                arguments = decode_json(arguments.encode(errors="replace") or b"{}")
        return tool_call(call_id, name, arguments)

    def _part(self, value: object, path: str) -> Part:
        if isinstance(value, str):
            return value
        kind = _type_of(value)
        if isinstance(kind, str) and kind in SHAPES:
            part = self._reader.read(SHAPES[kind], value, path)
            return self.media(part.given(self._reader, kind, path), part, path)
        if not (isinstance(kind, str) and kind in _TEXT_FIELDS):
            raise self.wrong_type(kind, path)
        text: str | None = getattr(self._reader.read(_TextPart, value, path), _TEXT_FIELDS[kind])
        if text is None:
            raise bad_request(f"{path}.{_TEXT_FIELDS[kind]}", "is required")
        return text

    def wrong_type(self, kind: object, path: str) -> RequestError:
        return bad_request(f"{path}.type", f"is {quoted(kind)}, but must be {self._part_types}")


def _type_of(part: object) -> object:
    """Return a part's `type`. If it has none, infer one from its fields."""
    if not isinstance(part, Mapping):
        return "text"  # reading it as text then raises the right error
    if part.get("type") is not None:
        return part["type"]
    return next((kind for kind in (*SHAPES, *_TEXT_FIELDS) if kind in part), None)
