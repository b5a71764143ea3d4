"""Constraints on the tokens that may be sampled. The engine derives their state from the tokens so far."""

from typing import Literal

from msgspec import Struct


class PortableGrammar(Struct, frozen=True, array_like=True):
    """A grammar as remote workers take it: a regex, or the JSON of a schema, a choice or a structural tag.

    If the kind is "none", there is no such form, and the text names the request field that prevents one.
    """

    kind: Literal["regex", "schema", "choice", "tag", "none"]
    text: str


class Grammar(Struct, frozen=True, tag=True):
    """A grammar in llguidance's Lark dialect. An end token is allowed wherever the text is complete."""

    start: str  # the start rule's expansion
    field: str  # the request field that it came from, for errors
    rules: str = ""  # the rules that `start` refers to
    form: PortableGrammar = PortableGrammar("none", "grammar")  # the local engine does not read it

    @property
    def lark(self) -> str:
        return f"start: {self.start}\n{self.rules}"


class OneOf(Struct, frozen=True, tag=True):
    tokens: tuple[int, ...]


class Speech(Struct, frozen=True, tag=True, kw_only=True):
    """Whisper's decoding rules. Its vocabulary is ordered: text, the end token, markers, timestamps."""

    never: tuple[int, ...]
    never_first: tuple[int, ...]
    end: int
    first_timestamp: int | None = None  # None for text without timestamps
    latest_start: int | None = None  # the largest offset of the opening timestamp from `first_timestamp`


Constraint = Grammar | OneOf | Speech


def ids_in(constraint: Constraint | None) -> tuple[int, ...]:
    if isinstance(constraint, Speech):
        return *constraint.never, *constraint.never_first, constraint.end, constraint.first_timestamp or 0
    return constraint.tokens if isinstance(constraint, OneOf) else ()
