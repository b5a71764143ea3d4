"""Write as plain turns what a chat template would drop or refuse: tools, calls, some roles and orders."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from foveal.inputs.conversation import Message, Part
from foveal.inputs.markup import CALL, END_CALL, around_arguments, as_json


def with_tools_described(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """At the end of the opening system message, which is added if there is none."""
    if not tools:
        return list(messages)
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = _call("function name", {"argument name": "value"})
    text = f"You can call these functions:\n{listed}\nTo call one, answer in this form:\n{example}"
    first, *rest = messages if messages[0].role == "system" else (Message("system", ()), *messages)
    return [replace(first, parts=joined([*first.parts, text])), *rest]


def with_calls_written(message: Message) -> Message:
    if not (calls := message.extras.get("tool_calls")):
        return message
    written = [_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
    return Message(message.role, joined([*message.parts, *written]), extras)


def as_user_turns(messages: Sequence[Message], shown: Iterable[bool]) -> list[Message]:
    """One that is not shown joins the user's turns beside it, as some templates need turns to alternate."""
    runs: list[list[Message]] = []
    takes_more = False
    for message, is_shown in zip(messages, shown, strict=True):
        # A template finds a tool's result by the call before it, so one that follows a recast one is lost.
        recast = not is_shown or (takes_more and message.role == "tool")
        if recast:
            tags = ("<tool_response>", "</tool_response>") if message.role == "tool" else ("", "")
            message = Message("user", joined([tags[0], *message.parts, tags[1]]))
        if not (runs and runs[-1][0].role == message.role == "user" and (recast or takes_more)):
            runs.append([])
        runs[-1].append(message)
        takes_more = recast
    return [_as_one(run) for run in runs]


def with_repeats_joined(messages: Sequence[Message], may_repeat: Callable[[str], bool]) -> list[Message]:
    """One speaker's turns in a row become one, where the template wants them to alternate."""
    turns = []
    for role, group in groupby(messages, attrgetter("role")):
        run = list(group)
        turns += [_as_one(run)] if run[1:] and role in ("user", "assistant") and not may_repeat(role) else run
    return turns


def with_a_user_first(messages: list[Message], assistant_may_open: Callable[[], bool]) -> list[Message]:
    """An empty turn goes before an assistant's greeting, where the template wants the user first."""
    first = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
    if messages[first].role != "assistant" or assistant_may_open():
        return messages
    return [*messages[:first], Message("user", ()), *messages[first:]]


def _as_one(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    extras = {name: extra for message in reversed(run) for name, extra in message.extras.items()}
    if calls := [call for message in run for call in message.extras.get("tool_calls", ())]:
        extras["tool_calls"] = calls
    return Message(run[0].role, joined(part for message in run for part in message.parts), extras)


def _call(name: str, arguments: object) -> str:
    before, after = around_arguments(name)
    return f"{CALL}{before}{arguments if isinstance(arguments, str) else as_json(arguments)}{after}{END_CALL}"


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Neighbouring texts become one. A new line parts two that no whitespace does."""
    whole: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        if is_text:
            texts = list(map(str, run))
            gaps = ["" if a[-1].isspace() or b[0].isspace() else "\n" for a, b in pairwise(texts)]
            whole.append("".join(chain.from_iterable(zip(texts, [*gaps, ""], strict=True))))
        else:
            whole += run
    return tuple(whole)
