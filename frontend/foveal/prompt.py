"""From what a caller wrote to token ids, with each item's plan laid in at its placeholder."""

from collections.abc import Sequence

from msgspec import Struct

from foveal.checkpoint import Checkpoint
from foveal.errors import RequestError
from foveal.media.item import Item, MediaPart
from foveal.template import Conversation
from foveal_shared.keys import digest
from foveal_shared.messages import Span


class Prompt(Struct, frozen=True):
    """What a route hands to the pipeline. In a raw string, special tokens are read as such."""

    content: Conversation | str | list[int]
    param: str  # the request field that it came from
    add_special_tokens: bool = False
    cache_salt: str | None = None

    @property
    def media(self) -> list[MediaPart]:
        return self.content.media if isinstance(self.content, Conversation) else []

    @property
    def length(self) -> int:
        """In characters, or in tokens for a list of ids."""
        return self.content.characters if isinstance(self.content, Conversation) else len(self.content)

    @property
    def tenant(self) -> bytes:
        """Goes into every key, so that tenants share no cache entry."""
        return b"" if self.cache_salt is None else digest(self.cache_salt.encode())


class Intermediate(Struct, frozen=True):
    """A prepared prompt. It holds no pixels: the backend that wants them has them made.

    A span's `unit` counts through the units of all the items, in order.
    """

    tokens: list[int]
    spans: tuple[Span, ...]
    items: tuple[Item, ...]
    tenant: bytes


def tokenize(prompt: Prompt, checkpoint: Checkpoint) -> list[int]:
    """The prompt's ids, with one placeholder for each item."""
    content, tokenizer = prompt.content, checkpoint.tokenizer
    if isinstance(content, Conversation):
        if checkpoint.template is None:
            raise RequestError("messages: this model has no chat template; use /v1/completions", "messages")
        content = checkpoint.template.render(content, tokenizer.escape)
    tokens = tokenizer.encode(content, prompt.add_special_tokens) if isinstance(content, str) else content
    if not tokens:
        raise RequestError(f"{prompt.param} is empty", prompt.param)
    placeholders = tokens.count(checkpoint.family.placeholder) if checkpoint.family else 0
    if placeholders != len(prompt.media):
        raise RequestError(
            f"{prompt.param} has {placeholders} image placeholders, but {len(prompt.media)} images",
            prompt.param,
        )
    return tokens


def expand(tokens: list[int], items: Sequence[Item], tenant: bytes) -> Intermediate:
    expanded: list[int] = []
    spans: list[Span] = []
    position = units = 0
    for item in items:
        found = tokens.index(item.plan.placeholder, position)
        expanded += tokens[position:found]
        spans += (Span(len(expanded) + s.start, s.length, units + s.unit, s.row) for s in item.plan.spans)
        expanded += item.plan.tokens
        position, units = found + 1, units + len(item.plan.unit_rows)
    return Intermediate(expanded + tokens[position:], tuple(spans), tuple(items), tenant)
