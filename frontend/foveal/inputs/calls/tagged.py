"""Arguments that each stand between tags: a string as it is, and any other value as JSON.

Only the tool's schema says which is meant.
"""

import re

from foveal.inputs.calls.reader import CallReader, Reading, as_json
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.schemas import STARTS, TYPES, Case, Parameter

_WITHIN_JSON_STRING = re.compile(r'[\[{](?:[^"]++|"(?:[^"\\\n]++|\\.)*+")*+"(?:[^"\\\n]++|\\.)*+')


def read_value(reader: CallReader, parameter: Parameter, closing: str, padding: str = "") -> Reading[None]:
    """Read a value and its closing tag, without the `padding` at its ends. A string is streamed."""
    ends = {closing, padding + closing}
    yield from reader.skip(padding)
    if parameter.is_string((yield from reader.peek())):
        reader.write('"')
        yield from reader.stream_until(reader.write_characters, *ends)
        reader.write('"')
        return
    pieces: list[str] = []
    end = yield from reader.stream_until(pieces.append, *ends)
    while end == closing and parameter.types != TYPES and _WITHIN_JSON_STRING.fullmatch("".join(pieces)):
        pieces.append(end)
        end = yield from reader.stream_until(pieces.append, *ends)
    text = "".join(pieces)
    reader.write(parameter.as_other(text) or as_json(text))


def value_rule(rules: Rules, schema: object, closing: str, padding: str = "") -> str:
    """The grammar of a value, and then of its `padding` and closing tag."""
    cases, end = rules.cases(schema), padding + closing
    if {case.type for case in cases if case.is_free} | {"integer"} == TYPES:
        cases = [Case("string")]  # any text will do, whatever it is read as
    scalars = [rules.scalar(case) for case in cases]
    nested = [case for case, rule in zip(cases, scalars, strict=True) if not rule and case.type != "string"]
    # A string must not be read as a value of another type, unless any value of that type would do.
    bounded = [*nested, *(case for case in cases if case.type == "boolean" and not case.is_free)]
    starts = "".join(f"\\x{ord(char):02x}" for case in bounded for char in STARTS[case.type])
    unlike = f" & ~/[{starts}](?s:.*)/" if starts else ""
    strings = [
        rules.string(case, closing) + (unlike if case.values is None else "")
        for case in cases
        if case.type == "string"
    ]
    texts = [*filter(None, scalars), *strings]
    forms = [rules.closed(" | ".join(texts), end)] if texts else []
    if nested:
        forms.append(f"{rules.json(*(case.schema for case in nested))} {rules.tag(end)}")
    return f"({' | '.join(forms)})"
