"""Read a JSON body into structs, with errors that name the field."""

import functools
import re
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct

from foveal.errors import RequestError, bad_request, quoted

Unsupported = dict[str, tuple[object, ...]]

_NOT_IN_JSON = ("file", "image_pil")  # fields that come only in a form, or from Python
_MAX_WARNINGS = 32
_MSGSPEC_PLACE = re.compile(r"(.*?)(?: - at `(?:key` in `)?\$\.?(.*)`)?", re.DOTALL)
_MSGSPEC_MISSING = re.compile(r"Object missing required field `(.*)`")


class Fields(Struct, frozen=True, kw_only=True):
    """One JSON object of a request."""

    # Known fields that we do not implement, each with its harmless values. Any other value is refused.
    unsupported: ClassVar[Unsupported] = {}
    # Known fields that change nothing here.
    ignored: ClassVar[frozenset[str]] = frozenset()


F = TypeVar("F", bound=Fields)
G = TypeVar("G", bound=Fields)
S = TypeVar("S", bound=Struct)


@functools.cache
def names_of(kind: type[Fields]) -> frozenset[str]:
    """Return every field that a struct knows, supported or not."""
    return frozenset({*kind.__struct_fields__, *kind.unsupported, *kind.ignored})


def has_field(body: Any, name: str) -> bool:
    return isinstance(body, dict) and body.get(name) is not None


def schema_of(*kinds: type[Fields]) -> dict[str, Any]:
    """Return the JSON schema of an object whose fields are split among these structs."""
    every = (f for kind in kinds for f in msgspec.structs.fields(kind))
    fields = [f for f in every if not (f.name in _NOT_IN_JSON and f.type is Any)]
    # Keys in JSON are strings, also where they stand for numbers.
    types = {f.name: dict[str, float] | None if f.type == dict[int, float] | None else f.type for f in fields}
    properties = {name: msgspec.json.schema(kind) for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": [f.name for f in fields if f.required]}


def read_as(*kinds: type[Fields]) -> Meta:
    """Annotate a nested object for `/openapi.json`. `Reader` reads it later, as one of these structs."""
    return Meta(extra_json_schema={"anyOf": [schema_of(kind) for kind in kinds]})


class Reader:
    """Reads the objects of one request, and collects its warnings and the paths of its unknown fields."""

    def __init__(self) -> None:
        self.unknown: list[str] = []
        self.notes: list[str] = []  # other warnings, as whole sentences
        self.aliases: dict[str, str] = {}  # for errors: what the caller called fields of `SamplingParams`

    @property
    def warnings(self) -> list[str] | None:
        paths = list(dict.fromkeys(self.unknown))[:_MAX_WARNINGS]
        ignored = [f"unknown field {quoted(path, 160)} was ignored" for path in paths]
        return ignored + list(dict.fromkeys(self.notes))[:_MAX_WARNINGS] or None

    def read(self, kind: type[F], value: object, path: str = "") -> F:
        """Read the object at `path`. `null` stands for a field's default."""
        if not isinstance(value, dict):
            raise RequestError(f"{path or 'the body'} must be a JSON object", path or None)
        prefix = f"{path}." if path else ""
        given = {name: field for name, field in value.items() if field is not None}
        for name in given:
            if name in kind.unsupported:
                if given[name] not in kind.unsupported[name]:
                    raise bad_request(prefix + name, "is not supported; leave it out")
            elif name not in kind.__struct_fields__ and name not in kind.ignored:
                self.unknown.append(f"{prefix}{name}")
        return convert(given, kind, prefix)

    def read_both(self, first: type[F], second: type[G], value: object) -> tuple[F, G]:
        """Read one object whose fields are split between two structs."""
        if not isinstance(value, dict):
            return self.read(first, value), self.read(second, value)
        names = names_of(second)
        rest = self.read(second, {name: field for name, field in value.items() if name in names})
        return self.read(first, {name: field for name, field in value.items() if name not in names}), rest


def convert(given: dict[str, Any], kind: type[S], prefix: str = "") -> S:
    """Convert a dict to a struct, and skip the fields that the struct lacks."""
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _explain(str(error), kind, prefix) from error


def _explain(message: str, kind: type[Struct], prefix: str) -> RequestError:
    if missing := _MSGSPEC_MISSING.fullmatch(message):
        return bad_request(prefix + missing[1], "is required")
    place = _MSGSPEC_PLACE.fullmatch(message)
    assert place is not None
    param = prefix + (place[2] or "").replace("[...]", "")
    problem = place[1][:200].replace(" | null", "")
    if get_origin(wanted := get_type_hints(kind).get(place[2])) is Literal:
        problem += f"; use one of {', '.join(get_args(wanted))}"
    return RequestError(f"{param}: {problem}", param)
