"""What limits the tokens that a choice may draw. The engine rebuilds its state from the tokens so far."""

from typing import Literal

from msgspec import Struct


class PortableGrammar(Struct, frozen=True, array_like=True):
    """A grammar as other engines take it: a regex, or the JSON of a schema, a choice or a structural tag.

    Where no such form exists, the text names the field of the request that is the cause.
    """

    kind: Literal["regex", "schema", "choice", "tag", "none"]
    text: str


class Grammar(Struct, frozen=True, tag=True):
    """In llguidance's Lark dialect. An end token is allowed wherever the text is complete."""

    start: str  # the start rule's expansion
    field: str  # of the request, for errors
    rules: str = ""  # those that `start` names
    form: PortableGrammar = PortableGrammar("none", "grammar")  # the local engine does not read it

    @property
    def lark(self) -> str:
        return f"start: {self.start}\n{self.rules}"


class OneOf(Struct, frozen=True, tag=True):
    tokens: tuple[int, ...]


class Speech(Struct, frozen=True, tag=True, kw_only=True):
    """Whisper's rules. Its ids are those of text, then the end token, the markers, and the timestamps."""

    never: tuple[int, ...]
    never_first: tuple[int, ...]
    end: int
    first_timestamp: int | None = None  # None for text without timestamps
    latest_start: int | None = None  # the most that the opening timestamp may lie past the first


Constraint = Grammar | OneOf | Speech


def ids_in(constraint: Constraint | None) -> tuple[int, ...]:
    if isinstance(constraint, Speech):
        return *constraint.never, *constraint.never_first, constraint.end, constraint.first_timestamp or 0
    return constraint.tokens if isinstance(constraint, OneOf) else ()
