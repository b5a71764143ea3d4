"""Render a conversation with the model's chat template, and find out by trial what that template can show."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foveal.conversation import Conversation, Message, Part
from foveal.errors import RequestError
from foveal.markup import CALL, THINK
from foveal.media.item import MediaPart, Modality
from foveal.plain_turns import as_user_turns, with_calls_written, with_tools_described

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


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.mentions_thinking = THINK in source
        self._source = source
        self._special_tokens = special_tokens
        self._takes_parts = self._reads_a_list_of_parts()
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
        messages, tools = conversation.messages, conversation.tools
        shown = tools.shown if tools else []
        plain_tools = tools is not None and not self._shows_tools

        def is_shown(index: int, message: Message) -> bool:
            if message.role not in ("system", "tool"):
                return True
            media = {part.modality for part in message.parts if not isinstance(part, str)}
            trials = (self._shows(message.role, index == 0, modality) for modality in (None, *media))
            return not (plain_tools and message.role == "tool") and all(trials)

        if not plain_tools:
            return as_user_turns(messages, is_shown), shown
        return as_user_turns(with_tools_described([*map(with_calls_written, messages)], shown), is_shown), []

    def _message(self, message: Message, escape: Callable[[str], str]) -> dict[str, object]:
        content: object
        if self._takes_parts:
            content = [
                {"type": "text", "text": escape(part)}
                if isinstance(part, str)
                else {"type": part.modality, part.modality: ""}  # some templates look for the field
                for part in message.parts or ("",)
            ]
        else:
            content = escape("\n".join(part for part in message.parts if isinstance(part, str)))
        return {"role": message.role, "content": content, **_escaped(message.extras, escape)}

    def _reads_a_list_of_parts(self) -> bool:
        """A template for plain strings fails on a list, leaves it out, or prints it with its keys."""
        text = self._try([{"role": "user", "content": [{"type": "text", "text": "Q1", "Q2": ""}]}])
        return "Q1" in text and "Q2" not in text

    @functools.cached_property
    def _shows_tools(self) -> bool:
        """And in the format that answers are parsed for."""
        messages = [self._message(message, str) for message in (_ASKS, _CALLS)]
        text = self._try(messages, tools=[{"type": "function", "function": _FUNCTION}])
        return "Q4" in text and re.search(rf'{CALL}\s*{{"name": "Q3"', text) is not None

    def _try_a_role(self, role: str, is_first: bool, modality: Modality | None) -> bool:
        """Whether a system or tool message is printed with its text, or else with such an item."""

        def rendered(*parts: Part) -> str:
            message = Message(role, parts, {"tool_call_id": _CALLED["id"]} if role == "tool" else {})
            around = [_ASKS, _CALLS] if role == "tool" else [] if is_first else [_INSTRUCTS, _ASKS, _ANSWERS]
            after = [] if role == "tool" else [_ASKS]
            return self._try([self._message(own, str) for own in (*around, message, *after)])

        text = rendered("Q1")
        if modality is None:
            if role == "system" and not is_first and "Q5" not in text:  # only the last one is printed
                return False
            return "Q1" in text and "'Q1'" not in text  # the second is a list of parts, printed as it is
        return rendered("Q1", MediaPart(modality, None, "", None)) not in (text, "")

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


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(name, escape): _escaped(entry, escape) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry, escape) for entry in value]
    return escape(value) if isinstance(value, str) else value
