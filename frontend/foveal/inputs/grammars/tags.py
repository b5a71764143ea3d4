"""A chat's grammar as an XGrammar structural tag, which vLLM, SGLang and TensorRT-LLM all read.

In every format, a call's tags enclose a JSON object there. A structural tag has no other way to enforce a
schema that all three have.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from foveal.inputs.calls.json_calls import around_arguments
from foveal.inputs.conversation import Tools
from foveal.inputs.grammars.rules import ANY_ARGUMENTS
from foveal.inputs.markup import Markup
from foveal_shared.constraints import PortableGrammar

_Element = dict[str, Any]

_ANY_TEXT = {"type": "any_text"}
_GAP = {"type": "regex", "pattern": r"[ \n]{0,4}"}
_SPECIAL = re.compile(r"[\\^$.|?*+()\[\]{}\x00-\x1f\x7f]")


def tag_of(
    answer: PortableGrammar | None,
    tools: Tools | None,
    schemas: Mapping[str, PortableGrammar],
    markup: Markup,
) -> PortableGrammar:
    """Build the structural tag. `schemas` are the tools' arguments."""
    body = _element(answer) if answer else _ANY_TEXT
    if tools:
        body = _with_calls(body if answer else None, tools, schemas, markup)
    if markup.thinking != "no":
        is_open = markup.thinking == "open"
        thinking = _tag("" if is_open else markup.thought.start, _ANY_TEXT, markup.thought.closing)
        after = {"type": "sequence", "elements": [thinking, _GAP, body]}
        body = after if is_open else _either(after, body)
    return PortableGrammar("tag", msgspec.json.encode({"type": "structural_tag", "format": body}).decode())


def pattern_of(form: PortableGrammar) -> str:
    """The regex of a regex or choice grammar, for protocols that have no list of choices."""
    if form.kind == "regex":
        return form.text
    choices = msgspec.json.decode(form.text, type=list[str])
    return f"({'|'.join(_SPECIAL.sub(_escape, choice) for choice in choices)})"


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}" if found[0].isprintable() else f"\\x{ord(found[0]):02x}"


def _with_calls(
    answer: _Element | None, tools: Tools, schemas: Mapping[str, PortableGrammar], markup: Markup
) -> _Element:
    calls, opening, closing = [], markup.call_format.opening, markup.call_format.closing
    for tool in tools.allowed:
        before, after = around_arguments(tool.name)
        arguments = _element(schemas.get(tool.name, ANY_ARGUMENTS.form))
        calls.append(_tag(opening + before, arguments, after + closing))
    listed = {"tags": calls, "stop_after_first": not tools.several}
    if tools.choice == "auto" and not answer:
        return {"type": "triggered_tags", "triggers": [opening], **listed}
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
