"""What the reader of every format gives."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from foveal_engine.layers.stored import StoredWeight


class TensorFiles(Protocol):
    """A name that is not among `names` raises `ValueError`. Whatever is returned has memory of its own."""

    is_quantised: bool

    @property
    def names(self) -> Collection[str]: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def tensor(self, name: str) -> Tensor:
        """A tensor as floats."""

    def matrix(self, name: str) -> StoredWeight:
        """A tensor as `[outputs, inputs]`. A stack of experts' matrices gives them one after another."""
