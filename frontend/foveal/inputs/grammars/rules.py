"""The grammar of a schema, a pattern or a choice. A caller's text only ever stands quoted in it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from llguidance import regex_to_lark

from foveal.errors import bad_request
from foveal.inputs.conversation import least_characters
from foveal_shared.constraints import Grammar, PortableGrammar

T = TypeVar("T")

_MAX_CHARACTERS = 2**20
# A space, or a new line with its indent. Small models never leave whitespace that has no bound.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}


def of_schema(schema: Mapping[str, Any], param: str) -> Grammar:
    _bounded(schema, param)
    start = _bounded("%json " + literal({**schema, "x-guidance": _JSON_OPTIONS}, param), param)
    return Grammar(start, param, form=PortableGrammar("schema", literal(schema)))


def of_pattern(pattern: str, param: str) -> Grammar:
    literal(_bounded(pattern, param), param)  # it refuses a lone surrogate
    start = _bounded(f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""', param)
    return Grammar(
        start, param, form=PortableGrammar("regex", pattern or "()")
    )  # other engines ignore an empty one


def of_choice(choices: Sequence[str], param: str) -> Grammar:
    if not choices:
        raise bad_request(param, "is empty; give at least one string")
    # One terminal, since the parser bounds the alternatives of a rule.
    choice = _bounded(" | ".join(literal(text, param) for text in _bounded(choices, param)), param)
    return Grammar("CHOICE", param, f"CHOICE: {choice}", PortableGrammar("choice", literal(choices)))


def literal(value: object, param: str = "") -> str:
    """Lark's strings are JSON's, but for the one control character that JSON leaves as it is."""
    try:
        return msgspec.json.encode(value).decode().replace("\x7f", "\\u007f")
    except (TypeError, ValueError, RecursionError) as error:  # only from Python
        raise bad_request(param, f"is not JSON: {error}") from error


def _bounded(value: T, param: str) -> T:
    if least_characters(value) > _MAX_CHARACTERS:
        raise bad_request(param, f"is above the limit of {_MAX_CHARACTERS} characters")
    return value


ANY_ARGUMENTS = of_schema({"type": "object"}, "tools")  # of a tool that is not held to its own schema
