"""The base of the transforms whose tiles are not pixels for the engine to normalise."""

from typing import ClassVar

from msgspec import Struct


class OpaqueTiles(Struct, frozen=True):
    """A tile is a file, tensors or samples, so it has no mean, standard deviation or form."""

    mean: ClassVar[tuple[float, ...]] = ()
    std: ClassVar[tuple[float, ...]] = ()
    form: ClassVar[tuple[int, ...]] = ()
