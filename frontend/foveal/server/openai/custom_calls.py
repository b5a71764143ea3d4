"""A custom tool takes free text. The model calls it as a function whose one argument is that text."""

from foveal.inputs.calls.reader import parsed
from foveal.inputs.conversation import CUSTOM_ARGUMENT, Conversation, Tool
from foveal.inputs.prompt import Prompt


def tools_of(prompt: Prompt) -> dict[str, Tool]:
    """The tools that a chat offers, by the names that the model knows."""
    tools = prompt.content.tools if isinstance(prompt.content, Conversation) else None
    return {tool.name: tool for tool in tools.offered} if tools else {}


def custom_input(arguments: str) -> str:
    """The text of a call, also of one that was cut off. Arguments of another form are given as they are."""
    for ending in ("", "}", '"}'):
        value = parsed(arguments + ending)
        if isinstance(value, dict) and isinstance(text := value.get(CUSTOM_ARGUMENT), str):
            return text
    return arguments
