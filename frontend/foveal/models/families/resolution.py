"""What a planner adds if it takes an image at its own resolution, so that the pipeline can lower that."""

from abc import ABC, abstractmethod
from typing import Generic

from foveal.models.families.base import Options


class OwnResolution(ABC, Generic[Options]):
    @abstractmethod
    def within(self, options: Options, pixels: int) -> Options:
        """Lower the default budget to `pixels`, but not below the least size that the options ask for."""
