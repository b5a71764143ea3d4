"""Write as plain turns what a chat template would drop or refuse: tools, their calls, and some roles."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from foveal.conversation import Message, Part
from foveal.markup import CALL, END_CALL, around_arguments, as_json


def with_tools_described(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """At the end of the opening system message, which is added if there is none."""
    if not tools:
        return list(messages)
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = _call("function name", {"argument name": "value"})
    text = f"You can call these functions:\n{listed}\nTo call one, answer in this form:\n{example}"
    first, *rest = messages if messages[0].role == "system" else (Message("system", ()), *messages)
    return [replace(first, parts=_joined([*first.parts, text])), *rest]


def with_calls_written(message: Message) -> Message:
    if not (calls := message.extras.get("tool_calls")):
        return message
    written = [_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
    return Message(message.role, _joined([*message.parts, *written]), extras)


def as_user_turns(messages: Sequence[Message], is_shown: Callable[[int, Message], bool]) -> list[Message]:
    """One that is not shown joins the user's turns beside it, as some templates need turns to alternate."""
    runs: list[list[Message]] = []
    takes_more = False
    for index, message in enumerate(messages):
        recast = not is_shown(index, message)
        if recast:
            tags = ("<tool_response>", "</tool_response>") if message.role == "tool" else ("", "")
            message = Message("user", _joined([tags[0], *message.parts, tags[1]]))
        if not (runs and runs[-1][0].role == message.role == "user" and (recast or takes_more)):
            runs.append([])
        runs[-1].append(message)
        takes_more = recast
    return [
        replace(run[0], parts=_joined(part for own in run for part in own.parts)) if run[1:] else run[0]
        for run in runs
    ]


def _call(name: str, arguments: object) -> str:
    before, after = around_arguments(name)
    return f"{CALL}{before}{arguments if isinstance(arguments, str) else as_json(arguments)}{after}{END_CALL}"


def _joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Neighbouring texts become lines of one."""
    joined: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        alike = list(run)
        joined += ["\n".join(map(str, alike))] if is_text else alike
    return tuple(joined)
