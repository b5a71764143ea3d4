"""A prompt as a route hands it to the pipeline, and as the pipeline hands it to a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from foveal.inputs.conversation import Conversation
from foveal.inputs.markup import Markup
from foveal.media.item import Item, MediaPart
from foveal_shared.keys import digest
from foveal_shared.messages import Span


class Raw(Struct, frozen=True):
    """Text or ids with no template around them. Special tokens and placeholders are read as such."""

    content: str | list[int]
    # None on a route that has no way to carry media, where a placeholder that is no token is plain text.
    media: tuple[MediaPart, ...] | None = None


class Prompt(Struct, frozen=True):
    """What a route hands to the pipeline."""

    content: Conversation | Raw
    param: str  # the request field that it came from
    add_special_tokens: bool | None = False  # None leaves it to the model
    cache_salt: str | None = None
    owner: bytes = b""  # the pipeline takes it from the request's reservation

    @property
    def media(self) -> Sequence[MediaPart]:
        return self.content.media or ()

    @property
    def ids(self) -> list[int] | None:
        given = self.content.content if isinstance(self.content, Raw) else None
        return given if isinstance(given, list) else None

    @property
    def length(self) -> int:
        """In characters, or in tokens for a list of ids."""
        return (
            self.content.characters if isinstance(self.content, Conversation) else len(self.content.content)
        )

    @property
    def tenant(self) -> bytes:
        return tenant_of(self.owner, self.cache_salt)


def tenant_of(owner: bytes, cache_salt: str | None) -> bytes:
    """It goes into every key, so that tenants share no cache entry."""
    return digest(owner, *([] if cache_salt is None else [cache_salt.encode(errors="surrogatepass")]))


class Range(NamedTuple):
    start: int
    length: int


class ItemRange(Struct, frozen=True):
    """Where an item stands among a prompt's tokens."""

    whole: Range  # with its markers
    patches: tuple[Range, ...] | None  # the runs of its rows; None if the whole is one


class PreparedPrompt(Struct, frozen=True):
    """A prepared prompt. It holds no pixels: the backend that wants them has them made.

    A span's `unit` counts through the units of all the items, in order.
    """

    tokens: list[int]
    make_unexpanded: Callable[[], list[int]]  # it may tokenize again, and few backends need it
    spans: tuple[Span, ...]
    items: tuple[Item, ...]
    item_ranges: tuple[ItemRange, ...]  # one for each item
    tenant: bytes
    param: str
    text: str | None  # with placeholders, and escaped; None if the prompt came as ids
    markup: Markup

    @property
    def unexpanded(self) -> list[int]:
        """With one placeholder for each item, as the model's processor takes them."""
        return self.make_unexpanded()
