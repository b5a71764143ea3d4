"""Render a conversation with the model's chat template.

Many templates drop or reject tools, system messages, or certain orders of roles. Test renderings with marker
strings ("Q0" to "Q6") show what a template supports, and the rest is rewritten as plain turns.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, get_args

from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.inputs import turns
from foveal.inputs.calls import FORMATS, JSON_CALLS
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.media.item import MediaPart, Modality

# Names that a caller's template variables may not use, because the renderer sets them.
RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)

_FUNCTION = {"name": "Q3", "description": "Q4", "parameters": {"type": "object", "properties": {}}}
_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": "Q3", "arguments": {"Q6": 1}}}
_USER, _ASSISTANT = Message("user", ("Q0",)), Message("assistant", ("Q0",))
_SYSTEM = Message("system", ("Q5",))
_CALLING = Message("assistant", ("",), {"tool_calls": [_TOOL_CALL]})

# The messages to put before and after a test message, by its role and its place in the conversation.
_PROBE_CONTEXTS: dict[tuple[str, str], tuple[Sequence[Message], Sequence[Message]]] = {
    ("system", "usual"): ([], [_USER]),
    ("system", "alone"): ([], []),
    ("system", "later"): ([_SYSTEM, _USER, _ASSISTANT], [_USER]),
    ("user", "usual"): ([], []),
    ("user", "again"): ([_USER], []),
    ("assistant", "usual"): ([_USER], [_USER]),
    ("assistant", "again"): ([_USER, _ASSISTANT], [_USER]),
    ("assistant", "first"): ([], [_USER]),
    ("tool", "usual"): ([_USER, _CALLING], []),
    ("tool", "uncalled"): ([_USER, _ASSISTANT], []),
}


class Escape(Protocol):
    def __call__(self, text: str, keep_tags: bool = False) -> str: ...


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._takes_parts = self._accepts_parts()
        self._puts_media_first = any(map(self._moves_media, get_args(Modality)))
        self._takes_string: dict[str, bool] = {}  # by role; each probe depends on the earlier ones
        for role in ("user", "assistant", "system", "tool"):
            self._takes_string[role] = "Q1" in self._probe_message(role, "usual", "Q1")
        self._shows = functools.cache(self._probe_role)
        text = self._probe_turns(_USER, _CALLING, tools=[{"type": "function", "function": _FUNCTION}])
        found = next((known for known in FORMATS if re.search(known.sign, text)), None)
        self._shows_tools = found is not None and "Q4" in text  # and in a format that we parse
        self.call_format = found if found and self._shows_tools else JSON_CALLS
        thoughts = (known.thought for known in (self.call_format, *FORMATS))
        self.thought = next((thought for thought in thoughts if thought.opening in source), None)

    @property
    def mentions_thinking(self) -> bool:
        return self.thought is not None

    def render(self, conversation: Conversation, escape: Escape) -> str:
        """Render the prompt, with one placeholder for each item. `escape` is applied to a caller's text."""
        try:
            tools = escaped(conversation.tools.shown, escape) if conversation.tools else None
            messages = self._adapt([_escaped_message(m, escape) for m in conversation.messages], tools)
            variables = escaped(conversation.variables, escape)
            text = self._render(
                [self._message(message) for message in messages],
                **variables,
                tools=tools if tools and self._shows_tools else None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
            )
        except Exception as error:  # a template is a program, which a caller's values can break in any way
            raise RequestError(
                f"messages: the model's chat template refuses them: {str(error)[:500]}", "messages"
            ) from error
        follows_result = conversation.add_generation_prompt and messages[-1].role == "tool"
        return text + self._missing_opening(text, variables) if follows_result else text

    def markers_around(self, placeholder: str, modality: Modality = "image") -> tuple[str, str]:
        """What the template writes before and after each item's placeholder."""
        item = MediaPart(modality, None, "", None)
        pieces = self._probe_message("user", "usual", as_list((item, item, "Q1"))).split(placeholder)
        closing = pieces[-1].partition("Q1")[0]
        return (pieces[1].removeprefix(closing), closing) if len(pieces) == 3 else ("", "")

    def check(self) -> None:
        """Raise an exception if the template cannot render a single user message."""
        if "Q0" not in self._render([self._message(_USER)], add_generation_prompt=True):
            raise ValueError("it leaves out the user's message")

    def _adapt(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
        """Rewrite the conversation into turns that the template prints."""
        plain_tools = tools is not None and not self._shows_tools  # so they must be described as text
        if plain_tools or not self._shows_calls:
            messages = [turns.inline_calls(message, self.call_format) for message in messages]
        elif any("tool_calls" in message.extras for message in messages) and not self._takes_text_arguments:
            messages = [*map(turns.with_object_arguments, messages)]
        if tools and plain_tools:
            messages = turns.describe_tools(messages, tools)

        def shows(message: Message, place: str, modality: Modality | None = None) -> bool:
            if message.role not in ("system", "tool"):
                return True
            return not (plain_tools and message.role == "tool") and self._shows(message.role, place, modality)

        def is_shown(message: Message, place: str) -> bool:
            media = {part.modality for part in message.parts if not isinstance(part, str)}
            return all(shows(message, place, modality) for modality in (None, *media))

        messages = turns.move_result_media(
            messages, lambda result: shows(result, "usual") and not is_shown(result, "usual")
        )
        messages = turns.as_user_turns(messages, map(is_shown, messages, _places(messages)))
        messages = turns.merge_repeats(messages, lambda role: self._shows(role, "again"))
        return turns.start_with_user(messages, lambda: self._shows("assistant", "first"))

    def _message(self, message: Message) -> dict[str, object]:
        """Convert a message for the template. Plain text stays a string, since many would print a list."""
        by_kind = sorted(message.parts, key=lambda part: isinstance(part, str))
        parts = turns.join_texts(by_kind if self._puts_media_first else message.parts) or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        content: object
        if self._takes_parts and (len(texts) < len(parts) or not self._takes_string.get(message.role)):
            content = as_list(parts)
        else:
            content = "\n".join(texts)
        converted = {"role": message.role, "content": content, **message.extras}
        if "reasoning_content" in converted and self._reads_thinking:
            converted["thinking"] = converted.pop("reasoning_content")
        return converted

    def _missing_opening(self, text: str, variables: Mapping[str, Any]) -> str:
        """The start of the assistant's turn, if the prompt ends with a finished one.

        Gemma 4's template prints a remark after its calls' results, ends the turn there, and opens no other.
        """
        asked = self._probe_turns(_USER, **variables, add_generation_prompt=False)
        turn_end = asked.rpartition("Q0")[2]
        if not (turn_end.strip() and text.endswith(turn_end)):
            return ""
        return self._probe_turns(_USER, **variables, add_generation_prompt=True).partition(asked)[2]

    def _accepts_parts(self) -> bool:
        """Whether content may be a list of parts. Other templates fail, drop it, or print its keys."""
        text = self._probe([{"role": "user", "content": [{"type": "text", "text": "Q1", "Q2": ""}]}])
        return "Q1" in text and "Q2" not in text

    def _moves_media(self, modality: Modality) -> bool:
        """Whether the template moves an item of this modality out from between two texts."""
        probes = ("Q1", "Q2"), ("Q1", MediaPart(modality, None, "", None), "Q2")
        without, text = (self._probe_message("user", "usual", as_list(parts)) for parts in probes)
        return text != without and "Q1Q2" in text

    @functools.cached_property
    def _shows_calls(self) -> bool:
        """Whether the template prints earlier tool calls, in any format."""
        return "Q3" in self._probe_turns(_USER, _CALLING)

    @functools.cached_property
    def _takes_text_arguments(self) -> bool:
        """Whether it prints a call whose arguments are not an object, as after an answer that was cut off."""
        call = _TOOL_CALL | {"function": {"name": "Q3", "arguments": "Q6"}}
        return "Q6" in self._probe_turns(_USER, replace(_CALLING, extras={"tool_calls": [call]}))

    @functools.cached_property
    def _reads_thinking(self) -> bool:
        """Whether it takes an earlier thought as `thinking`, and not as `reasoning_content`."""
        thoughts = {"reasoning_content": "Q1", "thinking": "Q2"}
        text = self._probe([self._message(_USER), self._message(_CALLING) | thoughts])
        return "Q2" in text and "Q1" not in text

    def _probe_role(self, role: str, place: str, modality: Modality | None = None) -> bool:
        """Whether the template prints such a message's text or, given a modality, its item."""
        if modality is None:
            text = self._probe_message(role, place, self._message(Message(role, ("Q1",)))["content"])
            loses_the_first = (role, place) == ("system", "later") and "Q5" not in text
            return _prints_the_text(text) and not loses_the_first
        item = MediaPart(modality, None, "", None)
        without, text = (self._probe_message(role, place, as_list(p)) for p in (("Q1",), ("Q1", item)))
        return text != without and _prints_the_text(text)

    def _probe_message(self, role: str, place: str, content: object) -> str:
        before, after = (
            [self._message(message) for message in side] for side in _PROBE_CONTEXTS[role, place]
        )
        extras = {"tool_call_id": _TOOL_CALL["id"]} if role == "tool" else {}
        return self._probe([*before, {"role": role, "content": content, **extras}, *after])

    def _probe_turns(self, /, *messages: Message, **variables: Any) -> str:
        return self._probe([*map(self._message, messages)], **variables)

    def _probe(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except Exception:
            return ""

    def _render(self, messages: list[Any], **variables: Any) -> str:
        return render_source(self._source, messages, {**self._special_tokens, **variables})


def render_source(source: str, messages: list[Any], variables: Mapping[str, Any]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered: Any = render_jinja_template([messages], chat_template=source, **variables)
    return str(rendered[0][0])


def _places(messages: Sequence[Message]) -> Iterator[str]:
    """Yield each message's place, as `_PROBE_CONTEXTS` names it for the system and tool roles."""
    after_calls = False
    for index, message in enumerate(messages):
        if message.role == "tool":
            yield "usual" if after_calls else "uncalled"
        else:
            after_calls = "tool_calls" in message.extras
            yield "later" if index else "usual" if len(messages) > 1 else "alone"


def _prints_the_text(prompt: str) -> bool:
    return "Q1" in prompt and "'Q1'" not in prompt  # quotes mean that a list's repr was printed


def as_list(parts: Sequence[Part]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": part.modality, part.modality: ""}  # some templates look for the field
        for part in parts
    ]


def _escaped_message(message: Message, escape: Escape) -> Message:
    """Escape a message. A system prompt may describe tags and an answer may begin with one, so they stay."""
    keep_tags = message.role in ("system", "assistant")
    parts = tuple(escape(part, keep_tags) if isinstance(part, str) else part for part in message.parts)
    return Message(message.role, parts, escaped(message.extras, escape))


def escaped(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {escaped(name, escape): escaped(entry, escape) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(entry, escape) for entry in value]
    return escape(value) if isinstance(value, str) else value
