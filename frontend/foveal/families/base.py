"""What the frontend needs of a model family that reads media."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from foveal.media.item import Modality, Plan
from foveal.media.options import TakesOptions
from foveal.tokenizer import Tokenizer

Facts_contra = TypeVar("Facts_contra", contravariant=True)
Options = TypeVar("Options")


class Planner(TakesOptions[Options], Protocol[Facts_contra, Options]):
    """One modality of one family. Plans, pixels and keys read its effective options and nothing else."""

    def plan(self, facts: Facts_contra, options: Options) -> Plan:
        """Raises `MediaError`."""


class Family(Protocol):
    placeholders: ClassVar[Mapping[Modality, str]]  # what a template or a raw prompt writes for an item
    item_token: int  # stands for an item of any modality in the ids, until its plan is laid in
    planners: Mapping[Modality, Planner[Any, Any]]  # for the modalities that this checkpoint reads
    video_template: str | None  # replaces the checkpoint's chat template in a chat that has a clip

    @staticmethod
    def settings_of(processor: Any) -> dict[str, Any]:
        """All that the family needs of transformers' processor, as plain data. It is kept on disk."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Tokenizer) -> None: ...
