"""Render a conversation with the model's chat template.

Many templates drop or reject tools, system messages, or certain orders of roles. Test renderings with marker
strings ("Q0" to "Q5") show what a template supports, and the rest is rewritten as plain turns.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import Any, get_args

from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.inputs.markup import CALL, END_CALL, THINK, around_arguments, as_json
from foveal.media.item import MediaPart, Modality

# Names that a caller's template variables may not use, because the renderer sets them.
RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)

_FUNCTION = {"name": "Q3", "description": "Q4", "parameters": {"type": "object", "properties": {}}}
_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": "Q3", "arguments": {}}}
_USER, _ASSISTANT = Message("user", ("Q0",)), Message("assistant", ("Q0",))
_SYSTEM = Message("system", ("Q5",))
_CALLING = Message("assistant", ("",), {"tool_calls": [_TOOL_CALL]})

# The messages to put before and after a test message, by its role and its place in the conversation.
_PROBE_CONTEXTS: dict[tuple[str, str], tuple[Sequence[Message], Sequence[Message]]] = {
    ("system", "usual"): ([], [_USER]),
    ("system", "alone"): ([], []),
    ("system", "later"): ([_SYSTEM, _USER, _ASSISTANT], [_USER]),
    ("user", "usual"): ([], []),
    ("user", "again"): ([_USER], []),
    ("assistant", "usual"): ([_USER], [_USER]),
    ("assistant", "again"): ([_USER, _ASSISTANT], [_USER]),
    ("assistant", "first"): ([], [_USER]),
    ("tool", "usual"): ([_USER, _CALLING], []),
    ("tool", "uncalled"): ([_USER, _ASSISTANT], []),
}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.mentions_thinking = THINK in source
        self._source = source
        self._special_tokens = special_tokens
        self._takes_parts = self._accepts_parts()
        self._puts_media_first = any(map(self._moves_media, get_args(Modality)))
        self._takes_string: dict[str, bool] = {}  # by role; each probe depends on the earlier ones
        for role in ("user", "assistant", "system", "tool"):
            self._takes_string[role] = "Q1" in self._probe_message(role, "usual", "Q1")
        self._shows = functools.cache(self._probe_role)

    def render(self, conversation: Conversation, escape: Callable[[str], str]) -> str:
        """Render the prompt, with one placeholder for each item. `escape` is applied to all user text."""
        try:
            messages, tools = self._adapt(conversation)
            return self._render(
                [self._message(message, escape) for message in messages],
                **_escaped(conversation.variables, escape),
                tools=_escaped(tools, escape) or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
            )
        except Exception as error:  # a template is a program, which a caller's values can break in any way
            raise RequestError(
                f"messages: the model's chat template refuses them: {str(error)[:500]}", "messages"
            ) from error

    def check(self) -> None:
        """Raise an exception if the template cannot render a single user message."""
        if "Q0" not in self._render([self._message(_USER, str)], add_generation_prompt=True):
            raise ValueError("it leaves out the user's message")

    def _adapt(self, conversation: Conversation) -> tuple[Sequence[Message], list[dict[str, Any]]]:
        """Rewrite the conversation into turns that the template prints. Also return the tools to pass it."""
        messages: Sequence[Message] = conversation.messages
        tools = conversation.tools
        shown = tools.shown if tools else []
        plain_tools = not self._shows_tools if tools else not self._shows_calls
        if plain_tools:
            messages, shown = _describe_tools([*map(_inline_calls, messages)], shown), []

        def is_shown(message: Message, place: str) -> bool:
            if message.role not in ("system", "tool"):
                return True
            media = {part.modality for part in message.parts if not isinstance(part, str)}
            probes = (self._shows(message.role, place, modality) for modality in (None, *media))
            return not (tools and plain_tools and message.role == "tool") and all(probes)

        turns = _as_user_turns(messages, map(is_shown, messages, _places(messages)))
        turns = _merge_repeats(turns, lambda role: self._shows(role, "again"))
        return _start_with_user(turns, lambda: self._shows("assistant", "first")), shown

    def _message(self, message: Message, escape: Callable[[str], str]) -> dict[str, object]:
        """Convert a message for the template. Plain text stays a string, since many would print a list."""
        by_kind = sorted(message.parts, key=lambda part: isinstance(part, str))
        parts = _join_texts(by_kind if self._puts_media_first else message.parts) or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        content: object
        if self._takes_parts and (len(texts) < len(parts) or not self._takes_string.get(message.role)):
            content = _as_list(parts, escape)
        else:
            content = escape("\n".join(texts))
        return {"role": message.role, "content": content, **_escaped(message.extras, escape)}

    def _accepts_parts(self) -> bool:
        """Whether content may be a list of parts. Other templates fail, drop it, or print its keys."""
        text = self._probe([{"role": "user", "content": [{"type": "text", "text": "Q1", "Q2": ""}]}])
        return "Q1" in text and "Q2" not in text

    def _moves_media(self, modality: Modality) -> bool:
        """Whether the template moves an item of this modality out from between two texts."""
        probes = ("Q1", "Q2"), ("Q1", MediaPart(modality, None, "", None), "Q2")
        without, text = (self._probe_message("user", "usual", _as_list(parts, str)) for parts in probes)
        return text != without and "Q1Q2" in text

    @functools.cached_property
    def _shows_tools(self) -> bool:
        """Whether the template prints tools, in a call format that we parse."""
        messages = [self._message(message, str) for message in (_USER, _CALLING)]
        text = self._probe(messages, tools=[{"type": "function", "function": _FUNCTION}])
        return "Q4" in text and re.search(rf'{CALL}\s*{{"name": "Q3"', text) is not None

    @functools.cached_property
    def _shows_calls(self) -> bool:
        """Whether the template prints earlier tool calls, in any format."""
        return "Q3" in self._probe([self._message(message, str) for message in (_USER, _CALLING)])

    def _probe_role(self, role: str, place: str, modality: Modality | None = None) -> bool:
        """Whether the template prints such a message's text or, given a modality, its item."""
        if modality is None:
            text = self._probe_message(role, place, self._message(Message(role, ("Q1",)), str)["content"])
            loses_the_first = (role, place) == ("system", "later") and "Q5" not in text
            return _prints_the_text(text) and not loses_the_first
        item = MediaPart(modality, None, "", None)
        without, text = (self._probe_message(role, place, _as_list(p, str)) for p in (("Q1",), ("Q1", item)))
        return text != without and _prints_the_text(text)

    def _probe_message(self, role: str, place: str, content: object) -> str:
        before, after = (
            [self._message(message, str) for message in side] for side in _PROBE_CONTEXTS[role, place]
        )
        extras = {"tool_call_id": _TOOL_CALL["id"]} if role == "tool" else {}
        return self._probe([*before, {"role": role, "content": content, **extras}, *after])

    def _probe(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except Exception:
            return ""

    def _render(self, messages: list[Any], **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered: Any = render_jinja_template(
            [messages], chat_template=self._source, **{**self._special_tokens, **variables}
        )
        return str(rendered[0][0])


def _places(messages: Sequence[Message]) -> Iterator[str]:
    """Yield each message's place, as `_PROBE_CONTEXTS` names it for the system and tool roles."""
    after_calls = False
    for index, message in enumerate(messages):
        if message.role == "tool":
            yield "usual" if after_calls else "uncalled"
        else:
            after_calls = "tool_calls" in message.extras
            yield "later" if index else "usual" if len(messages) > 1 else "alone"


def _prints_the_text(prompt: str) -> bool:
    return "Q1" in prompt and "'Q1'" not in prompt  # quotes mean that a list's repr was printed


def _as_list(parts: Sequence[Part], escape: Callable[[str], str]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": escape(part)}
        if isinstance(part, str)
        else {"type": part.modality, part.modality: ""}  # some templates look for the field
        for part in parts
    ]


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(name, escape): _escaped(entry, escape) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry, escape) for entry in value]
    return escape(value) if isinstance(value, str) else value


def _describe_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Describe the tools at the end of the first system message, adding one if needed."""
    if not tools:
        return list(messages)
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = _call_text("function name", {"argument name": "value"})
    text = f"You can call these functions:\n{listed}\nTo call one, answer in this form:\n{example}"
    first, *rest = messages if messages[0].role == "system" else (Message("system", ()), *messages)
    return [replace(first, parts=_join_texts([*first.parts, text])), *rest]


def _inline_calls(message: Message) -> Message:
    """Move a message's tool calls into its text."""
    if not (calls := message.extras.get("tool_calls")):
        return message
    written = [_call_text(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
    return Message(message.role, _join_texts([*message.parts, *written]), extras)


def _as_user_turns(messages: Sequence[Message], shown: Iterable[bool]) -> list[Message]:
    """Rewrite the messages that the template does not show as user turns.

    They are merged with the user turns next to them, because some templates need the roles to alternate.
    """
    runs: list[list[Message]] = []
    after_rewritten = False
    for message, is_shown in zip(messages, shown, strict=True):
        # Templates find a tool result by the call before it, so they drop one that follows a rewritten turn.
        rewritten = not is_shown or (after_rewritten and message.role == "tool")
        if rewritten:
            tags = ("<tool_response>", "</tool_response>") if message.role == "tool" else ("", "")
            message = Message("user", _join_texts([tags[0], *message.parts, tags[1]]))
        if not (runs and runs[-1][0].role == message.role == "user" and (rewritten or after_rewritten)):
            runs.append([])
        runs[-1].append(message)
        after_rewritten = rewritten
    return [_merge(run) for run in runs]


def _merge_repeats(messages: Sequence[Message], may_repeat: Callable[[str], bool]) -> list[Message]:
    """Merge consecutive turns of one role, if the template needs the roles to alternate."""
    turns = []
    for role, group in groupby(messages, attrgetter("role")):
        run = list(group)
        turns += [_merge(run)] if run[1:] and role in ("user", "assistant") and not may_repeat(role) else run
    return turns


def _start_with_user(messages: list[Message], assistant_may_open: Callable[[], bool]) -> list[Message]:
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
    return Message(run[0].role, _join_texts(part for message in run for part in message.parts), extras)


def _call_text(name: str, arguments: object) -> str:
    before, after = around_arguments(name)
    return f"{CALL}{before}{arguments if isinstance(arguments, str) else as_json(arguments)}{after}{END_CALL}"


def _join_texts(parts: Iterable[Part]) -> tuple[Part, ...]:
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
