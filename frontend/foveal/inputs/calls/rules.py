"""Write the grammar of a tool's arguments, in llguidance's Lark dialect, for a format that is not JSON.

llguidance's lexer is greedy and never goes back. Free text is therefore one terminal with the text that
closes it, unless that is a token.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from foveal.inputs.calls.schemas import NUMBER, WORDS, Case, Inexpressible, Schemas
from foveal.inputs.grammars.rules import literal, of_schema, regex, tag_term

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_STEPS = 2**15  # for all the tools of a request
_ANY = "(?s:.*)"
# A name or a key that no format would take for a part of its syntax.
_NAME = r"""[^\s\x00-\x1f"'(),:<=>\[\\\]{}]+"""
_SCALARS = {"integer": r"/-?(0|[1-9][0-9]*)/", "number": f"/{NUMBER}/"}
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,24}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


class _String(Struct, rename="camel", forbid_unknown_fields=True):
    min_length: Count = 0
    max_length: Count | None = None
    pattern: str | None = None
    format: str | None = None


class _Object(Struct, rename="camel", forbid_unknown_fields=True):
    properties: dict[str, Any] | None = None
    required: list[str] = []
    additional_properties: Any = None


class Rules(Schemas):
    """Collects rules, a tool at a time. `tokens` has the ids of the tags that are tokens."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        super().__init__({}, _STEPS)
        self.lines: list[str] = []
        self._tokens = tokens
        self._count = 0
        self._made: dict[int, tuple[str, object]] = {}

    def begin(self, root: Mapping[str, Any]) -> None:
        self.root, self.lines, self._made = root, [], {}

    def rule(self, expansion: str) -> str:
        return self._define(self._new_name(), expansion)

    def once(self, schema: object, expand: Callable[[], str]) -> str:
        """The rule for a schema, which is made only once, so that the schema may contain itself."""
        if id(schema) not in self._made:
            self._made[id(schema)] = (name := self._new_name()), schema  # it is kept, and so is its id
            self._define(name, expand())
        return self._made[id(schema)][0]

    def tag(self, text: str) -> str:
        return tag_term(text, self._tokens)

    def closed(self, body: str, closing: str) -> str:
        """Text that matches a terminal's expression, and then the text that closes it."""
        name = self._new_name().upper()
        if closing.startswith("<") and closing in self._tokens:
            return f"{self._define(name, body)} {self.tag(closing)}"
        return self._define(name, f"({body}) {literal(closing)}")

    def name(self, text: str) -> str:
        """A tool's name or a key, as a literal."""
        if not re.fullmatch(_NAME, text):
            raise Inexpressible
        return literal(text)

    def string(self, case: Case, closing: str) -> str:
        """The expression for a case's strings, unquoted. None of them contains `closing`."""
        if case.values is not None:
            if any(closing in value for value in case.values):
                raise Inexpressible
            return f"({' | '.join(map(literal, case.values))})"
        string = case.read(_String)
        patterns = [_ANY]
        if string.min_length or string.max_length is not None:
            patterns = [f"(?s:.){repeat(string.min_length, string.max_length)}"]
        if string.pattern is not None:  # it may match anywhere, unless it has anchors
            self.spend(len(string.pattern))
            head, tail = string.pattern.startswith("^"), string.pattern.endswith("$")
            patterns.append(f"{'' if head else _ANY}({string.pattern}){'' if tail else _ANY}")
        if string.format is not None:
            if string.format not in _STRING_FORMATS:
                raise Inexpressible
            patterns.append(_STRING_FORMATS[string.format])
        unclosed = f"~(/{_ANY}/ {literal(closing)} /{_ANY}/)"
        return f"({' & '.join([*map(regex, patterns), unclosed])})"

    def scalar(self, case: Case) -> str | None:
        """The expression for a case that needs no JSON schema: a word, or a number without bounds."""
        if case.type in ("boolean", "null"):
            values = case.values or ([True, False] if case.type == "boolean" else [None])
            spellings = {literal(value) for value in values}
            return f"({' | '.join(literal(word) for word in WORDS if WORDS[word] in spellings)})"
        return _SCALARS.get(case.type) if case.is_free else None

    def json(self, *schemas: object) -> str:
        """A rule for JSON that satisfies one of these parts of the root, which they may refer to."""
        text = literal({"anyOf": schemas})
        if '"$ref":"' in text:
            text = literal({"anyOf": schemas, "$defs": {"root": self.root}})
            if re.search(r'"\$ref":"(?!#["/])|"\$id":"', text):
                raise Inexpressible
            text = text.replace('"$ref":"#', '"$ref":"#/$defs/root')
        self.spend(len(text))
        if len(text) > 2**19:
            raise Inexpressible
        return self.rule(of_schema(msgspec.json.decode(text), "tools").start)

    def arguments(self, schema: object) -> Case:
        """The one kind of object that a tool's arguments are."""
        first, *others = self.cases(schema)
        if others:
            raise Inexpressible
        return first

    def members(
        self,
        case: Case,
        member: Callable[[str, object], str],
        separator: str = "",
        order: Callable[[Iterable[str]], list[str]] = list,
    ) -> str:
        """An object's members, in order. `member` gets a key's expression and its value's schema.

        If the object lists properties, other keys are allowed only if `additionalProperties` says so.
        """
        if case.values is not None:
            raise Inexpressible
        given = case.read(_Object)
        others = True if given.additional_properties is None else given.additional_properties
        schemas, required = dict(given.properties or {}), set(given.required)
        schemas |= {key: others for key in given.required if key not in schemas}
        keys = order(schemas)
        # `first` matches the remaining members if none came before them, and `rest` if one did.
        first = rest = '""'
        if others is not False and (given.properties is None or given.additional_properties is not None):
            unlisted = f" & ~({' | '.join(map(self.name, keys))})" if keys else ""
            other = self.rule(member(regex(_NAME) + unlisted, others))
            rest = self.rule(f"({separator} {other})*")
            first = self.rule(f"({other} {rest})?")
        for key in reversed(keys):
            this = self.rule(member(self.name(key), schemas[key]))
            first = self.rule(f"{this} {rest}" + ("" if key in required else f" | {first}"))
            rest = self.rule(f"({separator} {this}){'' if key in required else '?'} {rest}")
        return first

    def _new_name(self) -> str:
        self._count += 1
        return f"part_{self._count}"

    def _define(self, name: str, expansion: str) -> str:
        self.lines.append(f"{name}: {expansion}")
        return name


def repeat(least: int, most: int | None) -> str:
    if most is not None and most < least:
        raise Inexpressible
    return f"{{{least},{'' if most is None else most}}}"
