"""Read a JSON body into structs, with errors that name the field."""

import re
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from foveal.errors import RequestError, quoted

_MAX_WARNINGS = 32
_MSGSPEC_PLACE = re.compile(r"(.*?)(?: - at `(?:key` in `)?\$\.?(.*)`)?", re.DOTALL)
_MSGSPEC_MISSING = re.compile(r"Object missing required field `(.*)`")


class Fields(Struct, frozen=True, kw_only=True):
    """One JSON object of a request."""

    # Known fields that would change the answer, each with the values that would not. Others are refused.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Known fields that change nothing here.
    ignored: ClassVar[frozenset[str]] = frozenset()


F = TypeVar("F", bound=Fields)


def parse_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise RequestError("the body is not valid JSON: it is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error


class Reader:
    """Reads the objects of one request, and gathers a warning for each unknown field."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def read(self, kind: type[F], value: object, path: str = "") -> F:
        """`null` stands for a field's default."""
        if not isinstance(value, dict):
            raise RequestError(f"{path or 'the body'} must be a JSON object", path or None)
        prefix = f"{path}." if path else ""
        given = {name: field for name, field in value.items() if field is not None}
        for name in given:
            if name in kind.unsupported:
                if given[name] not in kind.unsupported[name]:
                    raise RequestError(f"{prefix}{name} is not supported; leave it out", prefix + name)
            elif not (
                name in kind.__struct_fields__ or name in kind.ignored or len(self.warnings) >= _MAX_WARNINGS
            ):
                self.warnings.append(f"unknown field {quoted(prefix + name)} was ignored")
        try:
            return msgspec.convert(given, kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise _explain(str(error), prefix) from error


def _explain(message: str, prefix: str) -> RequestError:
    if missing := _MSGSPEC_MISSING.fullmatch(message):
        return RequestError(f"{prefix}{missing[1]} is required", prefix + missing[1])
    place = _MSGSPEC_PLACE.fullmatch(message)
    assert place is not None
    param = prefix + (place[2] or "").replace("[...]", "")
    return RequestError(f"{param}: {place[1][:200].replace(' | null', '')}", param)
