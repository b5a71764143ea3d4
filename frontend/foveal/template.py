"""A conversation, and its rendering by the model's chat template."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from jinja2 import TemplateError
from msgspec import Struct

from foveal.errors import RequestError
from foveal.media.item import MediaPart


class Message(Struct, frozen=True):
    role: str
    parts: tuple[str | MediaPart, ...]
    # What else the template may print, such as `name` and `tool_calls`, as JSON values.
    extras: dict[str, Any] = {}


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]

    @property
    def characters(self) -> int:
        texts = (part for message in self.messages for part in message.parts if isinstance(part, str))
        extras = (repr(message.extras) for message in self.messages if message.extras)
        return sum(map(len, chain(texts, extras)))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._takes_parts = self._reads_a_list_of_parts()

    def render(self, conversation: Conversation, escape: Callable[[str], str]) -> str:
        """The prompt with one placeholder an item. `escape` is applied to all that the user wrote."""
        try:
            return self._render(
                [self._message(message, escape) for message in conversation.messages],
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
            )
        except (RecursionError, TemplateError, TypeError, ValueError) as error:
            raise RequestError(
                f"messages: the model's chat template refuses them: {error}", "messages"
            ) from error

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
        extras = {name: _escaped(value, escape) for name, value in message.extras.items()}
        return {"role": message.role, "content": content, **extras}

    def _reads_a_list_of_parts(self) -> bool:
        """A template for plain strings fails on a list, leaves it out, or prints it with its keys."""
        try:
            text = self._render([{"role": "user", "content": [{"type": "text", "text": "Q1", "Q2": ""}]}])
        except (TemplateError, TypeError, ValueError):
            return False
        return "Q1" in text and "Q2" not in text

    def _render(self, messages: list[Any], **flags: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered: Any = render_jinja_template(
            [messages], chat_template=self._source, **flags, **self._special_tokens
        )
        return str(rendered[0][0])


def _escaped(value: Any, escape: Callable[[str], str]) -> object:
    if isinstance(value, dict):
        return {escape(name): _escaped(entry, escape) for name, entry in value.items()}
    if isinstance(value, list):
        return [_escaped(entry, escape) for entry in value]
    return escape(value) if isinstance(value, str) else value
