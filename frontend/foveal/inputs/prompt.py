"""A prompt before and after the pipeline has prepared it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from foveal.inputs.conversation import Conversation
from foveal.inputs.markup import Markup
from foveal.media.content import Content
from foveal.media.item import MediaPart
from foveal.media.units import Item
from foveal_shared.adapters import Adapter
from foveal_shared.keys import digest
from foveal_shared.messages import Span


class Raw(Struct, frozen=True):
    """Text or token ids with no chat template. Special tokens and placeholders in it are parsed."""

    content: str | list[int]
    # None if the route cannot carry media. A placeholder that is not a token is then plain text.
    media: tuple[MediaPart, ...] | None = None


class Prompt(Struct, frozen=True):
    """What a route hands to the pipeline."""

    content: Conversation | Raw
    param: str  # the request field that it came from
    add_special_tokens: bool | None = False  # None leaves it to the model
    cache_salt: str | None = None
    prediction: str = ""  # what the answer is expected to resemble
    owner: bytes = b""  # the pipeline takes it from the request's reservation
    pages_param: str | None = None  # the option that chooses its documents' pages, once they are opened
    least_room: int = 0  # the tokens that it must leave for an answer
    is_background: bool = False  # nobody waits for it
    adapter: Adapter | None = None

    @property
    def media(self) -> Sequence[MediaPart]:
        return self.content.media or ()

    @property
    def ids(self) -> list[int] | None:
        given = self.content.content if isinstance(self.content, Raw) else None
        return given if isinstance(given, list) else None

    @property
    def length(self) -> int:
        """The length in characters, or in tokens for a list of ids."""
        return (
            self.content.characters if isinstance(self.content, Conversation) else len(self.content.content)
        )

    @property
    def tenant(self) -> bytes:
        return tenant_of(self.owner, self.cache_salt)


def tenant_of(owner: bytes, cache_salt: str | None) -> bytes:
    """Hash an API key and a cache salt. Every cache key includes it, so tenants share no entry."""
    return digest(owner, *([] if cache_salt is None else [cache_salt.encode(errors="surrogatepass")]))


class Range(NamedTuple):
    start: int
    length: int


class ItemRange(Struct, frozen=True):
    """The positions that an item takes in a prompt's tokens."""

    whole: Range  # including its start and end tokens
    patches: tuple[Range, ...] | None  # the runs of its embedding rows; None if they fill `whole`


class PreparedPrompt(Struct, frozen=True):
    """A tokenized prompt, ready for a backend. It holds no pixels: those are made when a backend asks.

    A span's `unit` is an index into the units of all the items, in order.
    """

    tokens: list[int]
    make_unexpanded: Callable[[], list[int]]  # lazy: it may tokenize again, and is rarely needed
    spans: tuple[Span, ...]
    items: tuple[Item, ...]
    item_ranges: tuple[ItemRange, ...]  # one for each item
    tenant: bytes
    param: str
    text: str | None  # with placeholders, and escaped; None if the prompt came as ids
    markup: Markup
    contents: Mapping[str, Content] = {}  # what each media part was read as, by its path
    warnings: tuple[str, ...] = ()  # of what the model does not get, or gets less of
    pages_param: str | None = None
    adapter: Adapter | None = None

    @property
    def scope(self) -> bytes:
        """What tells equal prompts apart: the tenant and the adapter."""
        return self.tenant + (self.adapter.name.encode(errors="surrogatepass") if self.adapter else b"")

    @property
    def unexpanded(self) -> list[int]:
        """The tokens with one placeholder for each item, as the model's processor takes them."""
        return self.make_unexpanded()
