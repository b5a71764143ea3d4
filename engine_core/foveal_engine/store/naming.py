"""An entry's key in the store: that of its unit or block, under the identity of the model behind it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from foveal_engine.kernels.device import Placement
from foveal_shared.keys import BlockKey, digest
from foveal_shared.messages import Unit


@dataclass(frozen=True)
class StoreKeys:
    model: bytes

    @classmethod
    def of_model(cls, files: Iterable[bytes], placement: Placement) -> Self:
        """By the hashes of its files' content, wherever they lie."""
        dtype = str(placement.dtype).removeprefix("torch.")
        return cls(digest(dtype.encode(), (placement.quantization or "").encode(), *files))

    def of_block(self, key: BlockKey) -> bytes:
        return digest(b"block", self.model, key)

    def of_units(self, units: Iterable[Unit]) -> dict[bytes, Unit]:
        return {digest(b"rows", self.model, unit.key, b"%d" % unit.rows): unit for unit in units}
