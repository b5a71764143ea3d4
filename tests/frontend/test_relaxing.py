"""A relaxed schema compiles, and gives way only where the compiler would refuse."""

import re

import pytest
from llguidance import LLMatcher

from foveal.inputs.grammars.relaxing import relaxed
from foveal.inputs.grammars.rules import of_schema


def compiles(schema):
    return not LLMatcher.validate_grammar(of_schema(schema, "schema").lark)


def nested(schema):
    return {"$defs": {"a": {"anyOf": [{"items": schema}]}}, "properties": {"not": {"$ref": "#/$defs/a"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"uniqueItems": True},
        {"contains": {}},
        {"propertyNames": {"pattern": "a"}},
        {"dependentRequired": {"a": ["b"]}},
        {"unevaluatedProperties": False},
        {"not": {"type": "null"}},
        {"if": {}},
        {"format": "file-path", "type": "string"},
        {"minProperties": 1, "properties": {"a": {}, "b": {}}},
        {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        *({"pattern": pattern} for pattern in ("(?<=a)b", r"(a)\1", r"\bfox\b", r"^a\Z")),
    ],
    ids=str,
)
def test_what_the_compiler_refuses_gives_way_and_is_named(schema):
    assert not compiles(nested(schema))
    assert compiles(relaxed(nested(schema), loosened := {}))
    assert list(loosened) == list(schema)[:1]


@pytest.mark.parametrize(
    "schema",
    [
        {"const": {"uniqueItems": True}},
        {"type": "string", "format": "date"},
        {"type": "integer", "format": "int32"},
        {"oneOf": [{"type": "string"}, {"type": "integer"}]},
        {"minProperties": 1},
        *({"pattern": pattern} for pattern in (r"\(?=", r"[(?=]a", r"\\1", r"(?P<a>b)(?:c)")),
    ],
    ids=str,
)
def test_the_rest_stays(schema):
    assert compiles(nested(schema))
    assert (relaxed(nested(schema), loosened := {}), loosened) == (nested(schema), {})


def test_a_pattern_loses_only_its_look_around():
    wider = relaxed({"pattern": r"^(?!^[-+.)]*(x)$)[+-]?\d*\.?\d*$"}, {})["pattern"]
    assert [bool(re.search(wider, text)) for text in ("-1.5", "one")] == [True, False]
