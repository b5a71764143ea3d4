"""A chat's grammar as an XGrammar structural tag, which vLLM, SGLang and TensorRT-LLM all read."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from foveal.inputs.conversation import Tools
from foveal.inputs.grammars.rules import ANY_ARGUMENTS
from foveal.inputs.markup import CALL, END_CALL, END_THINK, THINK, around_arguments
from foveal_shared.constraints import PortableGrammar

_Element = dict[str, Any]

_ANY_TEXT = {"type": "any_text"}
_GAP = {"type": "regex", "pattern": r"[ \n]{0,4}"}
_SPECIAL = re.compile(r"[\\^$.|?*+()\[\]{}\x00-\x1f\x7f]")


def tag_of(
    answer: PortableGrammar | None,
    tools: Tools | None,
    schemas: Mapping[str, PortableGrammar],
    thought: str | None,
) -> PortableGrammar:
    """Build the structural tag. `schemas` are the tools' arguments, and `thought` is a `Markup.thinking`."""
    body = _element(answer) if answer else _ANY_TEXT
    if tools:
        body = _with_calls(body if answer else None, tools, schemas)
    if thought:
        thinking = _tag("" if thought == "open" else THINK, _ANY_TEXT, END_THINK)
        after = {"type": "sequence", "elements": [thinking, _GAP, body]}
        body = after if thought == "open" else _either(after, body)
    return PortableGrammar("tag", msgspec.json.encode({"type": "structural_tag", "format": body}).decode())


def pattern_of(form: PortableGrammar) -> str:
    """The regex of a regex or choice grammar, for protocols that have no list of choices."""
    if form.kind == "regex":
        return form.text
    choices = msgspec.json.decode(form.text, type=list[str])
    return f"({'|'.join(_SPECIAL.sub(_escape, choice) for choice in choices)})"


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}" if found[0].isprintable() else f"\\x{ord(found[0]):02x}"


def _with_calls(answer: _Element | None, tools: Tools, schemas: Mapping[str, PortableGrammar]) -> _Element:
    calls = []
    for tool in tools.allowed:
        before, after = around_arguments(tool.name)
        arguments = _element(schemas.get(tool.name, ANY_ARGUMENTS.form))
        calls.append(_tag(CALL + before, arguments, after + END_CALL))
    listed = {"tags": calls, "stop_after_first": not tools.several}
    if tools.choice == "auto" and not answer:
        return {"type": "triggered_tags", "triggers": [CALL], **listed}
    only_calls = {"type": "tags_with_separator", "separator": "\n", "at_least_one": True, **listed}
    return _either(only_calls, answer) if answer and tools.choice == "auto" else only_calls


def _element(form: PortableGrammar) -> _Element:
    if form.kind == "schema":
        return {"type": "json_schema", "json_schema": msgspec.Raw(form.text)}
    return {"type": "regex", "pattern": pattern_of(form)}


def _tag(begin: str, content: _Element, end: str) -> _Element:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _either(*elements: _Element) -> _Element:
    return {"type": "or", "elements": elements}
