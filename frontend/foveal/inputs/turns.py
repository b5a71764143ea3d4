"""Rewrite a chat's messages into turns that a template prints."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from foveal.inputs.calls import JSON_CALLS
from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.reader import as_json
from foveal.inputs.conversation import Message, Part


def describe_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Describe the tools at the end of the first system message, adding one if needed."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = JSON_CALLS.write("function name", {"argument name": "value"})
    text = f"You can call these functions:\n{listed}\nTo call one, answer in this form:\n{example}"
    first, *rest = messages if messages[0].role == "system" else (Message("system", ()), *messages)
    return [replace(first, parts=join_texts([*first.parts, text])), *rest]


def inline_calls(message: Message, call_format: CallFormat) -> Message:
    """Move a message's tool calls into its text."""
    if not (calls := message.extras.get("tool_calls")):
        return message
    written = [
        call_format.write(**call["function"]) or JSON_CALLS.write(**call["function"]) for call in calls
    ]
    extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
    return Message(message.role, join_texts([*message.parts, *written]), extras)


def with_object_arguments(message: Message) -> Message:
    """Put arguments that are not an object into one, so that a cut-off call does not end a conversation."""

    def mended(function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        return function if isinstance(given, dict) else function | {"arguments": {"arguments": given}}

    calls = [call | {"function": mended(call["function"])} for call in message.extras.get("tool_calls", ())]
    return replace(message, extras=message.extras | {"tool_calls": calls}) if calls else message


def move_result_media(messages: Sequence[Message], loses_media: Callable[[Message], bool]) -> list[Message]:
    """Move media out of the tool results that would lose them, into a user turn after those results."""
    moved: list[Message] = []
    for role, group in groupby(messages, attrgetter("role")):
        media: list[Part] = []
        for message in group:
            if role == "tool" and loses_media(message):
                media += (part for part in message.parts if not isinstance(part, str))
                message = replace(message, parts=tuple(p for p in message.parts if isinstance(p, str)))
            moved.append(message)
        moved += [Message("user", tuple(media))] if media else []
    return moved


def as_user_turns(messages: Sequence[Message], shown: Iterable[bool]) -> list[Message]:
    """Rewrite the messages that the template does not show as user turns.

    They are merged with the user turns next to them, because some templates need the roles to alternate.
    """
    runs: list[list[Message]] = []
    after_rewritten = False
    for message, is_shown in zip(messages, shown, strict=True):
        # Templates find a tool result by the call before it, so they drop one that follows a rewritten turn.
        rewritten = not is_shown or (after_rewritten and message.role == "tool")
        if rewritten:
            tags = JSON_CALLS.result_tags if message.role == "tool" else ("", "")
            message = Message("user", join_texts([tags[0], *message.parts, tags[1]]))
        if not (runs and runs[-1][0].role == message.role == "user" and (rewritten or after_rewritten)):
            runs.append([])
        runs[-1].append(message)
        after_rewritten = rewritten
    return [_merge(run) for run in runs]


def merge_repeats(messages: Sequence[Message], may_repeat: Callable[[str], bool]) -> list[Message]:
    """Merge consecutive turns of one role, if the template needs the roles to alternate."""
    turns = []
    for role, group in groupby(messages, attrgetter("role")):
        run = list(group)
        turns += [_merge(run)] if run[1:] and role in ("user", "assistant") and not may_repeat(role) else run
    return turns


def start_with_user(messages: list[Message], assistant_may_open: Callable[[], bool]) -> list[Message]:
    """Insert an empty user turn before an opening assistant turn, if the template needs one."""
    first = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
    if messages[first].role != "assistant" or assistant_may_open():
        return messages
    return [*messages[:first], Message("user", ()), *messages[first:]]


def _merge(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    extras = {name: extra for message in reversed(run) for name, extra in message.extras.items()}
    if calls := [call for message in run for call in message.extras.get("tool_calls", ())]:
        extras["tool_calls"] = calls
    return Message(run[0].role, join_texts(part for message in run for part in message.parts), extras)


def join_texts(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Join adjacent texts into one, with a newline between two that have no whitespace there."""
    whole: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        if is_text:
            texts = list(map(str, run))
            gaps = ["" if a[-1].isspace() or b[0].isspace() else "\n" for a, b in pairwise(texts)]
            whole.append("".join(chain.from_iterable(zip(texts, [*gaps, ""], strict=True))))
        else:
            whole += run
    return tuple(whole)
