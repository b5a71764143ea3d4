"""What the frontend needs of a model family that reads media."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from msgspec import Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Modality, Plan
from foveal.media.options import Key, Stated
from foveal.media.transforms import Preload
from foveal.media.transforms.processor import ModelSource, Question
from foveal.models.families.tensors import Packer
from foveal_shared.config import Budget

Facts = TypeVar("Facts")
Options = TypeVar("Options")


class Planner(ABC, Generic[Facts, Options]):
    """One modality of one family. Plans, budgets, pixels and keys read only its effective options."""

    keys: Mapping[str, Key]
    needs_frame_size = False  # in a clip's facts
    packer: Packer | None = None  # without one, its items cannot go to an engine that takes tensors

    @abstractmethod
    def resolve(self, stated: Mapping[str, Stated]) -> Options:
        """Lay what callers stated over the model's defaults."""

    @abstractmethod
    def plan(self, facts: Facts, options: Options) -> Plan:
        """Raises `MediaError`."""

    @abstractmethod
    def budget(self, options: Options) -> Budget:
        """What no item's plan exceeds."""

    def for_item_count(self, options: Options, count: int) -> Options:
        """The options of an item in a prompt that has so many of its modality."""
        return options

    def question(self, facts: Any, options: Options) -> Question | None:
        """What a media worker must find out first. Its answer is then the facts that `plan` takes."""
        return None


Planners = Mapping[Modality, Planner[Any, Any]]


class Settings(Struct, frozen=True):
    """All that a family needs of transformers' processor and configuration. It is kept on disk."""

    placeholders: dict[Modality, str]  # what a template or a raw prompt writes for an item
    values: dict[str, Any]
    row_tokens: tuple[str, ...] = ()  # those that stand for rows, where they are not placeholders
    video_template: str | None = None  # replaces the checkpoint's chat template in a chat that has a clip


class Family(ABC):
    has_cross_attention = (
        False  # the decoder reads a prompt's one item by cross-attention, so there is no placeholder
    )
    preload: Preload = None

    def __init__(self, settings: Settings, tokenizer: Tokenizer, source: ModelSource) -> None:
        self.placeholders = settings.placeholders
        if not self.has_cross_attention:
            # It stands for an item of any modality in the ids, until the item's plan is laid in.
            self.item_token = tokenizer.special_token(next(iter(settings.placeholders.values())))
        self.planners = self.make_planners(settings.values, tokenizer, source)

    @staticmethod
    @abstractmethod
    def settings_of(processor: Any, config: Any) -> Settings: ...

    @abstractmethod
    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        """For the modalities that this checkpoint reads."""

    def strip_markers(self, text: str) -> str:
        """A prompt without the tokens that its items' plans write anew."""
        return text
