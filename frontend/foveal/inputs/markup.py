"""The tags that set reasoning and tool calls apart in an answer, as the Qwen families write them."""

import json
from typing import Literal

from msgspec import Struct

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# GLM wraps its answer in the first two, and the answer's core in the others.
GLM_WRAPPERS = ("<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")

# "open": the prompt has begun a thought. "possible": the answer may begin with one.
Thinking = Literal["no", "possible", "open"]


class Markup(Struct, frozen=True):
    """What to look for in one prompt's answer."""

    thinking: Thinking = "no"
    tools: frozenset[str] = frozenset()
    wrappers: tuple[str, ...] = ()  # tokens that are left out, though they are not special

    @property
    def tags(self) -> tuple[str, ...]:
        of_thought = (THINK, END_THINK) if self.thinking != "no" else ()
        return (*of_thought, CALL, END_CALL) if self.tools else of_thought


def around_arguments(name: str) -> tuple[str, str]:
    """What stands before and after a call's arguments, between its tags."""
    return f'\n{{"name": {as_json(name)}, "arguments": ', "}\n"


def as_json(value: object) -> str:
    """Spaced as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)
