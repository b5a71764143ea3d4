"""Which tags to parse in the answer to a prompt: those of its reasoning, its tool calls and its wrappers."""

from collections.abc import Collection
from typing import Any, Literal

from msgspec import Struct

from foveal.inputs.calls import FORMATS, JSON_CALLS
from foveal.inputs.calls.base import THINK, CallFormat, ThoughtTags
from foveal.inputs.conversation import Conversation
from foveal.inputs.template import ChatTemplate

# "open": the prompt ends inside a reasoning block. "possible": the answer may start one.
Thinking = Literal["no", "possible", "open"]


class Markup(Struct, frozen=True):
    thinking: Thinking = "no"
    tools: dict[str, dict[str, Any]] = {}  # the schemas of those that may be called, by name
    wrappers: tuple[str, ...] = ()  # tokens that are dropped from the answer
    call_format: CallFormat = JSON_CALLS
    thought: ThoughtTags = THINK
    stops: frozenset[str] = frozenset()  # the wrappers that are also end tokens, as GLM-4.1V's last one is

    @property
    def tags(self) -> tuple[str, ...]:
        calls = self.call_format.opening, self.call_format.closing, *self.call_format.inner_tags
        reasoning = (self.thought.opening, self.thought.closing) if self.thinking != "no" else ()
        return (*reasoning, *calls) if self.tools else reasoning


def find_markup(chat: Conversation, text: str, template: ChatTemplate, tokens: Collection[str]) -> Markup:
    """The markup for a chat that was rendered as `text`. `tokens` are the tokenizer's added ones."""
    allowed = chat.tools.allowed if chat.tools else ()
    tools = {tool.name: tool.function.get("parameters", {}) for tool in allowed}
    # A template without tools does not show the model's format, but its tokenizer may.
    formats = template.call_format, *FORMATS
    thought = template.thought or next((f.thought for f in formats if f.thought.opening in tokens), None)
    wrappers = tuple(
        wrapper
        for known in FORMATS
        if known is template.call_format or all(wrapper in tokens for wrapper in known.wrappers)
        for wrapper in known.wrappers
        if wrapper in tokens
    )
    thinking = _thinking(chat, text, thought) if thought else "no"
    return Markup(thinking, tools, wrappers, template.call_format, thought or THINK)


def _thinking(chat: Conversation, text: str, thought: ThoughtTags) -> Thinking:
    """Find whether the answer starts in reasoning, from the prompt's end, which a user cannot write."""
    if not chat.add_generation_prompt:
        begun = "".join(part for part in chat.messages[-1].parts if isinstance(part, str))
        is_open = chat.continue_final_message and begun.rfind(thought.start) > begun.rfind(thought.closing)
        return "open" if is_open else "no"
    end = text.rstrip()
    return "open" if end.endswith(thought.start) else "no" if end.endswith(thought.closing) else "possible"
