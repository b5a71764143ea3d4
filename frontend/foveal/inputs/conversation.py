"""A chat in the one form that every protocol converts its messages to."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from foveal.media.item import MediaPart

Part = str | MediaPart
CUSTOM_ARGUMENT = "input"


class Message(Struct, frozen=True):
    role: str
    parts: tuple[Part, ...]
    # Other fields that the template may print, such as `name` and `tool_calls`, as JSON values.
    extras: dict[str, Any] = {}


class Tool(Struct, frozen=True):
    function: dict[str, Any]  # `name`, and optionally `description` and `parameters`
    param: str  # the request field that holds its schema, for errors
    strict: bool = False
    relaxed: dict[str, Any] | None = None  # what can be enforced of its schema, if it is not strict
    namespace: str | None = None
    is_custom: bool = False  # the caller takes `CUSTOM_ARGUMENT` alone, as free text

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def bare_name(self) -> str:
        return self.name.removeprefix(qualified(self.namespace, ""))


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class Tools(Struct, frozen=True):
    offered: tuple[Tool, ...]
    choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel: bool = True

    @property
    def shown(self) -> list[dict[str, Any]]:
        """The tools to describe in the prompt: none if the model may not call them."""
        offered = () if self.choice == "none" else self.offered
        return [{"type": "function", "function": tool.function} for tool in offered]

    @property
    def allowed(self) -> tuple[Tool, ...]:
        if isinstance(self.choice, Tool):
            return (self.choice,)
        return () if self.choice == "none" else self.offered

    @property
    def several(self) -> bool:
        """Whether one answer may make more than one call."""
        return self.parallel and not isinstance(self.choice, Tool)


class ThinkingBudget(Struct, frozen=True):
    tokens: int
    param: str


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Tools | None = None
    variables: dict[str, Any] = {}  # for the template
    thinking_budget: ThinkingBudget | None = None

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]

    @property
    def characters(self) -> int:
        """A lower bound on the length of the chat's text."""
        texts = (part for message in self.messages for part in message.parts if isinstance(part, str))
        others = (
            *(message.extras for message in self.messages),
            self.variables,
            self.tools and self.tools.shown,
        )
        return sum(map(len, texts)) + sum(map(least_characters, filter(None, others)))


def least_characters(value: object) -> int:
    """A lower bound on a JSON value's length as text. Serialising a huge one would block the event loop."""
    total, pending, seen = 0, [value], set()
    while pending:
        if isinstance(part := pending.pop(), str):
            total += len(part)
            continue
        total += 2
        if isinstance(part, list | tuple | Mapping) and id(part) not in seen:  # it may be cyclic
            seen.add(id(part))
            pending += [*part, *part.values()] if isinstance(part, Mapping) else part
    return total
