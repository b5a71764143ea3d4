"""Render a conversation with the model's chat template, and find out by trial what that template can show."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

from foveal.errors import RequestError
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.inputs.markup import CALL, THINK
from foveal.inputs.plain_turns import (
    as_user_turns,
    joined,
    with_a_user_first,
    with_calls_written,
    with_repeats_joined,
    with_tools_described,
)
from foveal.media.item import MediaPart, Modality

# What the renderer takes as its own arguments, or hands to every template.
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
_CALLED = {"id": "123456789", "type": "function", "function": {"name": "Q3", "arguments": {}}}
_ASKS, _ANSWERS = Message("user", ("Q0",)), Message("assistant", ("Q0",))
_INSTRUCTS = Message("system", ("Q5",))
_CALLS = Message("assistant", ("",), {"tool_calls": [_CALLED]})


# What stands before and after a message on trial, by its role and its place in the conversation.
_TRIALS: dict[tuple[str, str], tuple[Sequence[Message], Sequence[Message]]] = {
    ("system", "usual"): ([], [_ASKS]),
    ("system", "alone"): ([], []),
    ("system", "later"): ([_INSTRUCTS, _ASKS, _ANSWERS], [_ASKS]),
    ("user", "usual"): ([], []),
    ("user", "again"): ([_ASKS], []),
    ("assistant", "usual"): ([_ASKS], [_ASKS]),
    ("assistant", "again"): ([_ASKS, _ANSWERS], [_ASKS]),
    ("assistant", "first"): ([], [_ASKS]),
    ("tool", "usual"): ([_ASKS, _CALLS], []),
    ("tool", "uncalled"): ([_ASKS, _ANSWERS], []),
}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.mentions_thinking = THINK in source
        self._source = source
        self._special_tokens = special_tokens
        self._takes_parts = self._reads_a_list_of_parts()
        self._puts_media_first = any(map(self._moves_out_of_the_text, get_args(Modality)))
        self._takes_string: dict[str, bool] = {}  # by role; each trial uses those before it
        for role in ("user", "assistant", "system", "tool"):
            self._takes_string[role] = "Q1" in self._try_between(role, "usual", "Q1")
        self._shows = functools.cache(self._try_a_role)

    def render(self, conversation: Conversation, escape: Callable[[str], str]) -> str:
        """The prompt with one placeholder an item. `escape` is applied to all that the user wrote."""
        try:
            messages, tools = self._fitted(conversation)
            return self._render(
                [self._message(message, escape) for message in messages],
                **_escaped(conversation.variables, escape),
                tools=_escaped(tools, escape) or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
            )
        except Exception as error:  # a template is a program, which a caller's values can break in any way
            raise RequestError(
                f"messages: the model's chat template refuses them: {str(error)[:500]}", "messages"
            ) from error

    def check(self) -> None:
        """Raises whatever the template does, if it cannot render one question."""
        if "Q0" not in self._render([self._message(_ASKS, str)], add_generation_prompt=True):
            raise ValueError("it leaves out the user's message")

    def _fitted(self, conversation: Conversation) -> tuple[Sequence[Message], list[dict[str, Any]]]:
        """The conversation in turns that the template prints, and the tools to give it."""
        messages: Sequence[Message] = conversation.messages
        tools = conversation.tools
        shown = tools.shown if tools else []
        plain_tools = not self._shows_tools if tools else not self._shows_calls
        if plain_tools:
            messages, shown = with_tools_described([*map(with_calls_written, messages)], shown), []

        def is_shown(message: Message, place: str) -> bool:
            if message.role not in ("system", "tool"):
                return True
            media = {part.modality for part in message.parts if not isinstance(part, str)}
            trials = (self._shows(message.role, place, modality) for modality in (None, *media))
            return not (tools and plain_tools and message.role == "tool") and all(trials)

        turns = as_user_turns(messages, map(is_shown, messages, _places(messages)))
        turns = with_repeats_joined(turns, lambda role: self._shows(role, "again"))
        return with_a_user_first(turns, lambda: self._shows("assistant", "first")), shown

    def _message(self, message: Message, escape: Callable[[str], str]) -> dict[str, object]:
        """Text alone is a string wherever the template reads one, since many print a list as it is."""
        by_kind = sorted(message.parts, key=lambda part: isinstance(part, str))
        parts = joined(by_kind if self._puts_media_first else message.parts) or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        content: object
        if self._takes_parts and (len(texts) < len(parts) or not self._takes_string.get(message.role)):
            content = _as_list(parts, escape)
        else:
            content = escape("\n".join(texts))
        return {"role": message.role, "content": content, **_escaped(message.extras, escape)}

    def _reads_a_list_of_parts(self) -> bool:
        """A template for plain strings fails on a list, leaves it out, or prints it with its keys."""
        text = self._try([{"role": "user", "content": [{"type": "text", "text": "Q1", "Q2": ""}]}])
        return "Q1" in text and "Q2" not in text

    def _moves_out_of_the_text(self, modality: Modality) -> bool:
        """Whether it prints such an item, but not between the texts that it stands between."""
        trials = ("Q1", "Q2"), ("Q1", MediaPart(modality, None, "", None), "Q2")
        without, text = (self._try_between("user", "usual", _as_list(parts, str)) for parts in trials)
        return text != without and "Q1Q2" in text

    @functools.cached_property
    def _shows_tools(self) -> bool:
        """And in the format that answers are parsed for."""
        messages = [self._message(message, str) for message in (_ASKS, _CALLS)]
        text = self._try(messages, tools=[{"type": "function", "function": _FUNCTION}])
        return "Q4" in text and re.search(rf'{CALL}\s*{{"name": "Q3"', text) is not None

    @functools.cached_property
    def _shows_calls(self) -> bool:
        """In any format."""
        return "Q3" in self._try([self._message(message, str) for message in (_ASKS, _CALLS)])

    def _try_a_role(self, role: str, place: str, modality: Modality | None = None) -> bool:
        """Whether such a message is printed with its text, or else with such an item."""
        if modality is None:
            text = self._try_between(role, place, self._message(Message(role, ("Q1",)), str)["content"])
            loses_the_first = (role, place) == ("system", "later") and "Q5" not in text
            return _prints_the_text(text) and not loses_the_first
        item = MediaPart(modality, None, "", None)
        without, text = (self._try_between(role, place, _as_list(p, str)) for p in (("Q1",), ("Q1", item)))
        return text != without and _prints_the_text(text)

    def _try_between(self, role: str, place: str, content: object) -> str:
        before, after = ([self._message(message, str) for message in side] for side in _TRIALS[role, place])
        extras = {"tool_call_id": _CALLED["id"]} if role == "tool" else {}
        return self._try([*before, {"role": role, "content": content, **extras}, *after])

    def _try(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except Exception:
            return ""

    def _render(self, messages: list[Any], **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered: Any = render_jinja_template(
            [messages], chat_template=self._source, **{**self._special_tokens, **variables}
        )
        return str(rendered[0][0])


def _places(messages: Sequence[Message]) -> Iterator[str]:
    """For each system or tool message, its place as `_TRIALS` names it."""
    after_calls = False
    for index, message in enumerate(messages):
        if message.role == "tool":
            yield "usual" if after_calls else "uncalled"
        else:
            after_calls = "tool_calls" in message.extras
            yield "later" if index else "usual" if len(messages) > 1 else "alone"


def _prints_the_text(prompt: str) -> bool:
    return "Q1" in prompt and "'Q1'" not in prompt  # the second is a list of parts, printed as it is


def _as_list(parts: Sequence[Part], escape: Callable[[str], str]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": escape(part)}
        if isinstance(part, str)
        else {"type": part.modality, part.modality: ""}  # some templates look for the field
        for part in parts
    ]


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(name, escape): _escaped(entry, escape) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry, escape) for entry in value]
    return escape(value) if isinstance(value, str) else value
