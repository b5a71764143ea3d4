"""What a format of tool calls and reasoning must say."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from foveal.inputs.calls.reader import CallReader, Reading
from foveal.inputs.calls.rules import Rules


class ThoughtTags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # plain text that follows the opening tag

    @property
    def start(self) -> str:
        return self.opening + self.label


THINK = ThoughtTags("<think>", "</think>")


class CallFormat(ABC):
    """How a family of models writes its thoughts, and its calls between an `opening` and a `closing` tag."""

    # A regex for a prompt in this format, in which the tool "Q3" is offered and was called with `Q6: 1`.
    sign: str
    opening, closing = "<tool_call>", "</tool_call>"
    inner_tags: tuple[str, ...] = ()  # those within a call that may be tokens
    result_tags = ("<tool_response>", "</tool_response>")
    thought = THINK
    stops: tuple[str, ...] = ()  # tokens that end an answer, which a checkpoint may fail to list
    wrappers: tuple[str, ...] = ()  # tokens that are dropped from an answer

    @property
    def tags(self) -> tuple[str, ...]:
        thought = self.thought.opening, self.thought.closing
        return self.opening, self.closing, *self.inner_tags, *self.result_tags, *thought

    @abstractmethod
    def read(self, reader: CallReader) -> Reading[None]:
        """Read the calls that follow an opening tag, and write their arguments as JSON."""

    @abstractmethod
    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        """The grammar of one call, without its tags. Raises `Inexpressible` if the format has none."""

    def block_rule(self, call: str, several: bool) -> str:
        """The grammar of what stands between the tags, given the rule for one call."""
        return call

    def write(self, name: str, arguments: object) -> str | None:
        """A call as text, for a template that prints none. None leaves it to be written as JSON."""
        return None
