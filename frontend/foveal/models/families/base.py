"""What a model family provides: a planner for each modality, which turns options and a header into a plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import MAX_ROWS, MediaError, Modality, Plan, Transform
from foveal.media.options import Key, Stated
from foveal.media.transforms import Preload
from foveal.media.transforms.processor import ModelSource, Question
from foveal.models.families.tensors import Packer
from foveal_shared.config import Budget
from foveal_shared.messages import Grid, Span

Facts = TypeVar("Facts")
Options = TypeVar("Options")


class Planner(ABC, Generic[Facts, Options]):
    """Plans one modality of one family. Plans, budgets, pixels and keys depend only on resolved options."""

    keys: Mapping[str, Key]  # the options that it accepts
    needs_frame_size = False  # whether `plan` reads the size of a clip's frames
    packer: Packer | None = None  # needed to send items to a remote worker that takes tensors

    @abstractmethod
    def resolve(self, stated: Mapping[str, Stated]) -> Options:
        """Merge the options that callers set with the model's defaults."""

    @abstractmethod
    def plan(self, facts: Facts, options: Options) -> Plan:
        """Plan an item from its header: its tokens, spans and transform. Raises `MediaError`."""

    @abstractmethod
    def budget(self, options: Options) -> Budget:
        """An upper bound on the plan of any item under these options."""

    def for_item_count(self, options: Options, count: int) -> Options:
        """Adjust the options for a prompt that has `count` items of this modality."""
        return options

    def question(self, facts: Any, options: Options) -> Question | None:
        """A job to run in a media worker before planning. Its answer replaces the facts given to `plan`."""
        return None


Planners = Mapping[Modality, Planner[Any, Any]]


class Settings(Struct, frozen=True):
    """What a family needs from transformers' processor and configuration. It is cached on disk."""

    placeholders: dict[Modality, str]  # what a template or a raw prompt writes for an item
    values: dict[str, Any]
    row_tokens: tuple[str, ...] = ()  # the tokens for embedding rows, if they differ from the placeholders
    video_template: str | None = None  # replaces the checkpoint's chat template in a chat that has a clip


class Family(ABC):
    has_cross_attention = False  # if so, a prompt has one item and no placeholder
    has_two_towers = False  # if so, a prompt is one text or one image, and has no placeholder
    uses_remote_code = False  # whether --trust-remote-code may replace transformers' classes
    adds_special_tokens = True  # whether its processor has the tokenizer add them to a prompt
    preload: Preload = None
    aliases: tuple[str, ...] = ()  # names for such a model that clients have built in

    def __init__(self, settings: Settings, tokenizer: Tokenizer, source: ModelSource) -> None:
        self.placeholders = settings.placeholders
        if not (self.has_cross_attention or self.has_two_towers):
            # This token stands for an item of any modality, until the item's plan replaces it.
            self.item_token = tokenizer.special_token(next(iter(settings.placeholders.values())))
        self.planners = self.make_planners(settings.values, tokenizer, source)

    @staticmethod
    @abstractmethod
    def settings_of(processor: Any, config: Any) -> Settings: ...

    @abstractmethod
    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        """Build a planner for each modality that this checkpoint reads."""

    def strip_markers(self, text: str) -> str:
        """Remove from a rendered prompt the markers that its items' plans will write themselves."""
        return text


class PlanBuilder:
    """Builds a plan from the text that the processor would write, with one `row` token for each unit."""

    def __init__(self, tokenizer: Tokenizer, row: str) -> None:
        self.row = row
        self._tokenizer, self._row_token = tokenizer, tokenizer.special_token(row)

    def plan(
        self, text: str, rows: Sequence[int], transform: Transform, grids: Sequence[Grid] = (), **rest: Any
    ) -> Plan:
        """Build the plan. `rows` and `grids` have an entry for each unit, and `rest` goes to `Plan`."""
        if sum(rows) > MAX_ROWS:
            raise MediaError(f"would be {sum(rows)} tokens, above the limit of {MAX_ROWS}; lower max_pixels")
        before, middle, after = self._tokenizer.split_plain_ends(text)
        tokens: list[int] = []
        spans: list[Span] = []
        for token in self._tokenizer.encode(middle):
            if token != self._row_token:
                tokens.append(token)
                continue
            unit = len(spans)
            spans.append(Span(len(tokens), rows[unit], unit, grid=grids[unit] if grids else None))
            tokens += [token] * rows[unit]
        return Plan(tuple(tokens), tuple(spans), tuple(rows), transform, before=before, after=after, **rest)
