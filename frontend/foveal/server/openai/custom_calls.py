"""A custom tool takes free text. The model calls it as a function whose one argument is that text."""

from foveal.inputs.calls.reader import parsed
from foveal.inputs.conversation import CUSTOM_ARGUMENT, Conversation, Tool
from foveal.inputs.prompt import Prompt


def tools_of(prompt: Prompt) -> dict[str, Tool]:
    """The tools that a chat offers, by the names that the model knows."""
    tools = prompt.content.tools if isinstance(prompt.content, Conversation) else None
    return {tool.name: tool for tool in tools.offered} if tools else {}


def custom_input(arguments: str) -> str:
    """Extract a call's text, even if it was cut off. Arguments of another shape are returned unchanged."""
    for ending in ("", "}", '"}'):
        value = parsed(arguments + ending)
        if isinstance(value, dict) and isinstance(text := value.get(CUSTOM_ARGUMENT), str):
            return text
    return arguments
