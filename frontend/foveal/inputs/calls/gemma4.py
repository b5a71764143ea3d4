"""Thoughts and calls as Gemma 4 writes them. Keys are bare and sorted, and a token quotes each string:

<|channel>thought\\n...<channel|><|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from foveal.inputs.calls.base import CallFormat, ThoughtTags
from foveal.inputs.calls.literals import LiteralReader
from foveal.inputs.calls.reader import CallReader, Reading
from foveal.inputs.calls.rules import Count, Rules, repeat
from foveal.inputs.calls.schemas import Case, Inexpressible

_QUOTE = '<|"|>'


class _Array(Struct, rename="camel", forbid_unknown_fields=True):
    items: Any = True
    min_items: Count = 0
    max_items: Count | None = None


class Gemma4Calls(CallFormat):
    sign = r"<\|tool_call>call:Q3{Q6:"
    opening, closing = "<|tool_call>", "<tool_call|>"
    inner_tags = (_QUOTE,)
    result_tags = ("<|tool_response>", "<tool_response|>")
    thought = ThoughtTags("<|channel>", "<channel|>", "thought")
    stops = ("<turn|>", "<|tool_response>")  # after its calls, it opens their result

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("call:")
        reader.begin((yield from reader.until("{")).strip())
        yield from LiteralReader(reader, _QUOTE).arguments("}")

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        return f'"call:" {rules.name(name)} {_object(rules, rules.arguments(schema))}'


def _value(rules: Rules, schema: object) -> str:
    def expand() -> str:
        cases = rules.cases(schema)
        numbers = [case for case in cases if case.type in ("integer", "number")]
        forms = [_form(rules, case) for case in cases if case not in numbers]
        if all(case.is_free for case in numbers):
            return " | ".join([*forms, *filter(None, map(rules.scalar, numbers))])
        return " | ".join([*forms, rules.json(*(case.schema for case in numbers))])

    return rules.once(schema, expand)


def _form(rules: Rules, case: Case) -> str:
    if case.type == "string":
        return f"{rules.tag(_QUOTE)} {rules.closed(rules.string(case, _QUOTE), _QUOTE)}"
    return rules.scalar(case) or (_object if case.type == "object" else _array)(rules, case)


def _object(rules: Rules, case: Case) -> str:
    def member(key: str, schema: object) -> str:
        return f"{rules.closed(key, ':')} {_value(rules, schema)}"

    members = rules.members(case, member, '","', partial(sorted, key=str.lower))
    return f'"{{" {members} "}}"'


def _array(rules: Rules, case: Case) -> str:
    array = case.read(_Array)
    if case.values is not None or array.max_items == 0:
        raise Inexpressible
    item, later = _value(rules, array.items), None if array.max_items is None else array.max_items - 1
    more = f'("," {item}){repeat(max(array.min_items - 1, 0), later)}' if later != 0 else ""
    return f'"[" ({item} {more}){"" if array.min_items else "?"} "]"'
