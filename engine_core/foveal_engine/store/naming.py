"""Name entries in the store. A key hashes the unit's or the block's key with the model's identity."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from foveal_engine.kernels.device import Placement
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.transfers import StoredBlock
from foveal_shared.keys import digest
from foveal_shared.messages import Unit

# A change to a rounding's arithmetic needs a new name here, or stored rows would change its answers.
_ROUNDINGS = {"int8": "int8/64"}


@dataclass(frozen=True)
class StoreKeys:
    model: bytes

    @classmethod
    def of_model(cls, files: Iterable[bytes], placement: Placement) -> Self:
        """Identify a model by the hashes of its files, so that a copy elsewhere shares its entries."""
        dtype = str(placement.dtype).removeprefix("torch.")
        rounding = placement.quantization or ""
        return cls(digest(dtype.encode(), _ROUNDINGS.get(rounding, rounding).encode(), *files))

    def of_blocks(self, request: Request, blocks: Iterable[StoredBlock]) -> dict[bytes, StoredBlock]:
        return {
            digest(
                b"block" if block.whole else b"full layers", self.model, request.block_key(block.number)
            ): block
            for block in blocks
        }

    def of_snapshots(self, request: Request, places: Iterable[int]) -> dict[bytes, int]:
        """Each place is a count of blocks, and the last of those names the snapshot."""
        return {digest(b"state", self.model, request.block_key(place - 1)): place for place in places}

    def of_units(self, units: Iterable[Unit]) -> dict[bytes, Unit]:
        return {digest(b"rows", self.model, unit.key, b"%d" % unit.rows): unit for unit in units}
