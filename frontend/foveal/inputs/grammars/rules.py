"""Build a grammar from a JSON schema, a regex or a list of choices. A caller's text is always quoted."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from llguidance import regex_to_lark

from foveal.errors import bad_request
from foveal.inputs.conversation import least_characters
from foveal_shared.constraints import Grammar, PortableGrammar

T = TypeVar("T")

_MAX_CHARACTERS = 2**20
# Allow one space, or a newline and an indent. Given unlimited whitespace, small models never stop writing it.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}


def of_schema(schema: Mapping[str, Any], param: str) -> Grammar:
    _bounded(schema, param)
    start = _bounded("%json " + literal({**schema, "x-guidance": _JSON_OPTIONS}, param), param)
    return Grammar(start, param, form=PortableGrammar("schema", literal(schema)))


def of_pattern(pattern: str, param: str) -> Grammar:
    literal(_bounded(pattern, param), param)  # it refuses a lone surrogate
    start = _bounded(regex(pattern) if pattern else '""', param)
    portable = PortableGrammar("regex", pattern or "()")  # other engines ignore an empty regex
    return Grammar(start, param, form=portable)


def of_choice(choices: Sequence[str], param: str) -> Grammar:
    if not choices:
        raise bad_request(param, "is empty; give at least one string")
    # One terminal, since the parser bounds the alternatives of a rule.
    choice = _bounded(" | ".join(literal(text, param) for text in _bounded(choices, param)), param)
    return Grammar("CHOICE", param, f"CHOICE: {choice}", PortableGrammar("choice", literal(choices)))


def literal(value: object, param: str = "") -> str:
    """Quote a value for Lark. Its strings are JSON's, except that DEL must be escaped too."""
    try:
        return msgspec.json.encode(value).decode().replace("\x7f", "\\u007f")
    except (TypeError, ValueError, RecursionError) as error:  # only the Python API can pass such a value
        raise bad_request(param, f"is not JSON: {error}") from error


def regex(pattern: str) -> str:
    """Quote a regular expression for Lark."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def tag_term(tag: str, tokens: Mapping[str, int]) -> str:
    """The term for a tag. llguidance matches an added token only by its id, never as text."""
    return f"<[{tokens[tag]}]>" if tag in tokens else literal(tag)


def _bounded(value: T, param: str) -> T:
    if least_characters(value) > _MAX_CHARACTERS:
        raise bad_request(param, f"is above the limit of {_MAX_CHARACTERS} characters")
    return value


ANY_ARGUMENTS = of_schema({"type": "object"}, "tools")  # for a tool whose schema is not enforced
