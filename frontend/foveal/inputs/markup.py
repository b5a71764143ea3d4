"""The tags that mark reasoning and tool calls in an answer, in the Qwen families' format."""

import json
from typing import Literal

from msgspec import Struct

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# GLM wraps its whole answer in the first pair, and the final result in the second.
GLM_WRAPPERS = ("<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")

# "open": the prompt ends inside a reasoning block. "possible": the answer may start one.
Thinking = Literal["no", "possible", "open"]


class Markup(Struct, frozen=True):
    """Which tags to parse in the answer to one prompt."""

    thinking: Thinking = "no"
    tools: frozenset[str] = frozenset()
    wrappers: tuple[str, ...] = ()  # ordinary tokens that are dropped from the answer

    @property
    def tags(self) -> tuple[str, ...]:
        reasoning = (THINK, END_THINK) if self.thinking != "no" else ()
        return (*reasoning, CALL, END_CALL) if self.tools else reasoning


def around_arguments(name: str) -> tuple[str, str]:
    """The text before and after a tool call's arguments, inside the call's tags."""
    return f'\n{{"name": {as_json(name)}, "arguments": ', "}\n"


def as_json(value: object) -> str:
    """Serialise a value with the spacing that chat templates use."""
    return json.dumps(value, ensure_ascii=False)
