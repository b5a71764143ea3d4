"""Join the pieces that an item's pictures were cut into. Mostly a piece is a unit; Qwen's unit takes two."""

from collections.abc import Sequence

from msgspec.structs import replace

from foveal.media.item import Plan
from foveal_shared.keys import UnitKey, digest
from foveal_shared.messages import Pixels, Unit


def pieces_of(plan: Plan, unit: int) -> range:
    """Their numbers among all the pieces. The last unit may have fewer; a closing one, none."""
    return range(len(plan.frames) * len(plan.tile_rows))[unit * plan.stack : (unit + 1) * plan.stack]


def closing_units(plan: Plan, tenant: bytes) -> list[Pixels]:
    keys = (UnitKey(digest(tenant, pixels.unit.key)) for pixels in plan.closing)
    return [replace(own, unit=Unit(key, own.unit.rows)) for own, key in zip(plan.closing, keys, strict=True)]


def joined_unit(pieces: Sequence[Unit]) -> Unit:
    """The encoder repeats a piece that stands alone, so equal pieces are the same unit as one of them."""
    if len(set(pieces)) == 1:
        return pieces[0]
    return Unit(UnitKey(digest(*(piece.key for piece in pieces))), pieces[0].rows)


def joined_pixels(pieces: Sequence[Pixels]) -> Pixels:
    first, unit = pieces[0], joined_unit([piece.unit for piece in pieces])
    if unit == first.unit:
        return first
    data = memoryview(b"".join(piece.data for piece in pieces))
    return replace(first, unit=unit, shape=(len(pieces), *first.shape), data=data)
