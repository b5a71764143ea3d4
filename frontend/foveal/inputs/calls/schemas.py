"""Take a tool's JSON schema apart by type, for the formats whose arguments are not JSON."""

import builtins
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Struct

T = TypeVar("T")

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# Templates print some values as Python does, so models write both spellings.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_DIGITS = "-0123456789"
STARTS = {"null": "nN", "boolean": "tTfF", "integer": _DIGITS, "number": _DIGITS, "array": "[", "object": "{"}

_BOUNDS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
_KEYWORDS = {
    "string": "minLength maxLength pattern format",
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "boolean": "",
    "null": "",
    "array": "items prefixItems additionalItems minItems maxItems uniqueItems contains unevaluatedItems",
    "object": "properties required additionalProperties patternProperties propertyNames minProperties "
    "maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
TYPES = frozenset(_KEYWORDS)
_COMBINERS = frozenset({"$ref", "anyOf", "oneOf", "allOf", "not", "if"})
_ASSERTIONS = frozenset(" ".join(_KEYWORDS.values()).split()) | {"const", "enum"}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PARAMETER_STEPS = 512
_STEP_BYTES = 256


class Inexpressible(Exception):
    """A schema is malformed, is too large, or says something that a format's grammar cannot."""


class Case(Struct, frozen=True):
    """The values of one type that a schema allows: the listed `values`, or all that satisfy `keywords`."""

    type: str
    keywords: dict[str, Any] = {}
    values: list[Any] | None = None

    @property
    def is_free(self) -> bool:
        return self.values is None and not self.keywords

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": self.type, **self.keywords} if self.values is None else {"enum": self.values}

    def read(self, kind: builtins.type[T]) -> T:
        """The keywords as a struct, which lists those that its reader can enforce."""
        try:
            return msgspec.convert(self.keywords, kind)
        except msgspec.ValidationError as error:
            raise Inexpressible from error


class Schemas:
    """Splits the parts of the schema `root`. Its steps are bounded, since references multiply a schema."""

    def __init__(self, root: Mapping[str, Any], steps: int) -> None:
        self.root, self._steps = root, steps

    def spend(self, length: int) -> None:
        self._steps -= 1 + length // _STEP_BYTES
        if self._steps < 0:
            raise Inexpressible

    def cases(self, schema: object) -> list[Case]:
        try:
            cases = list(self._cases(schema, TYPES))
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Inexpressible from error  # nothing has validated the schema yet
        if not cases:
            raise Inexpressible
        return cases

    def _cases(self, schema: Any, allowed: frozenset[str]) -> Iterator[Case]:
        self.spend(0)
        schema = {} if schema is True else schema
        types = allowed & _declared_types(schema)
        if combiners := schema.keys() & _COMBINERS:
            (combiner,) = combiners
            parts = [self._target(schema[combiner])] if combiner == "$ref" else schema[combiner]
            is_union = combiner in ("anyOf", "oneOf") or (combiner in ("$ref", "allOf") and len(parts) == 1)
            if not is_union or schema.keys() & _ASSERTIONS:
                raise Inexpressible
            for part in parts:
                yield from self._cases(part, types)
            return
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        self.spend(len(msgspec.json.encode(listed)))
        for name in (name for name in _KEYWORDS if name in types):
            keywords = {key: schema[key] for key in _KEYWORDS[name].split() if key in schema}
            if listed is None:
                if name != "integer" or "number" not in types:
                    yield Case(name, keywords)
            elif values := [value for value in listed if _type_of(value) == name]:
                if keywords:
                    raise Inexpressible
                yield Case(name, values=values)

    def _target(self, reference: str) -> object:
        document, *path = unquote(reference).split("/")
        if document != "#":
            raise Inexpressible
        target: Any = self.root
        for step in path:
            target = target[int(step) if type(target) is list else step.replace("~1", "/").replace("~0", "~")]
        return target


class Parameter(Struct, frozen=True):
    """What one argument may be, which decides whether a text such as `5` is a string."""

    types: frozenset[str] = TYPES
    strings: frozenset[str] = frozenset()  # those that the schema lists

    @classmethod
    def of(cls, root: Mapping[str, Any], key: str) -> "Parameter":
        """Read as much as can be read: a schema that is not enforced may be anything."""
        schemas, parameter, keywords = Schemas(root, _PARAMETER_STEPS), cls(), root
        with suppress(Inexpressible, StopIteration):
            keywords = next(case.keywords for case in schemas.cases(root) if case.type == "object")
        with suppress(Inexpressible, AttributeError, TypeError):
            schema = keywords.get("properties", {}).get(key, keywords.get("additionalProperties", {}))
            parameter = cls((_declared_types(schema) & TYPES) or TYPES)
            cases = schemas.cases(schema)
            strings = (value for case in cases if case.type == "string" for value in case.values or ())
            return cls(frozenset(case.type for case in cases), frozenset(strings))
        return parameter

    def is_string(self, first: str) -> bool:
        """Whether a text that begins with this character is surely a string."""
        return "string" in self.types and not any(first in STARTS.get(name, "") for name in self.types)

    def as_other(self, text: str) -> str | None:
        """The JSON of a text that spells a value of another type than string. Otherwise None."""
        spelled = WORDS.get(text.strip(), text.strip())
        if re.fullmatch(NUMBER, spelled):
            kinds = {"number", "integer"} if spelled.lstrip("-").isdigit() else {"number"}
        else:
            try:
                kinds = {_type_of(msgspec.json.decode(spelled))} - {"string"}
            except (ValueError, RecursionError):
                return None
        fits = kinds & self.types if "string" in self.types else kinds
        return spelled if fits and text not in self.strings else None


def _declared_types(schema: Mapping[str, Any]) -> frozenset[str]:
    declared = schema.get("type", TYPES)
    types = frozenset([declared] if isinstance(declared, str) else declared)
    return types | {"integer"} if "number" in types else types


def _type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")
