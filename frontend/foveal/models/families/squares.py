"""Planning for the families whose vision tower takes square tiles of one size."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from foveal.media.content import Clip, Size
from foveal.media.options import BUDGET_KEYS, Key, Stated, fixed, values_of
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Facts, Options, PlanBuilder, Planner
from foveal.models.families.frames import FRAME_KEYS, FrameSampling


def square_defaults(processor: Any, config: Any, rows: int, *names: str) -> Defaults:
    """Read a processor's defaults. `rows` is per tile. The tile size is the config's, not the processor's."""
    side = config.vision_config.image_size
    return {
        **pixel_defaults(processor, *names),
        "tile": side if isinstance(side, int) else side[0],
        "rows": rows,
    }


def closest_grid(size: Size, grids: Iterable[tuple[int, int]], tile: int) -> tuple[int, int]:
    """Pick the columns and rows nearest in shape. On a tie the later wins, if the picture half fills it."""
    best, best_gap = (1, 1), float("inf")
    for columns, rows in grids:
        gap = abs(size.width / size.height - columns / rows)
        fills_half = 2 * size.width * size.height > columns * rows * tile**2
        if gap < best_gap or (gap == best_gap and fills_half):
            best, best_gap = (columns, rows), gap
    return best


class SquarePlanner(Planner[Facts, Options]):
    extra_keys: ClassVar[Mapping[str, Key]] = {}

    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        self._defaults, self._builder = defaults, builder
        self._tile: int = defaults["tile"]
        self._rows: int = defaults["rows"]
        self._square = Size(self._tile, self._tile)
        sides = [f"size.{side}" for side in ("height", "width", "shortest_edge", "longest_edge")]
        sides += ["crop_size.height", "crop_size.width"]
        self.keys: dict[str, Key] = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            **dict.fromkeys(sides, fixed(self._tile, "the tile size of the weights")),
            "do_resize": fixed(True),
            **self.extra_keys,
        }

    def _views(self, given: Mapping[str, Any]) -> Views:
        return Views.of(self._defaults, given, self._tile)

    def _tiles_within(self, given: Mapping[str, Any], limit: int) -> int:
        """How many tiles `max_pixels` allows, from 1 to `limit`."""
        return max(min(given.get("max_pixels", limit * self._tile**2) // self._tile**2, limit), 1)


class FrameOptions(Struct, frozen=True):
    views: Views
    sampling: FrameSampling


class SquareVideos(SquarePlanner[Clip, FrameOptions]):
    """Each frame is one tile, so `max_pixels` does not change the token count."""

    extra_keys: ClassVar[Mapping[str, Key]] = FRAME_KEYS

    def resolve(self, stated: Mapping[str, Stated]) -> FrameOptions:
        given, defaults = values_of(stated), self._defaults
        sampling = self.sampling_kind(given).of(
            given, default_fps=defaults["fps"], default_frames=defaults["num_frames"]
        )
        return FrameOptions(self._views(given).taking((self._square,)), sampling)

    def sampling_kind(self, given: Mapping[str, Any]) -> type[FrameSampling]:
        return FrameSampling
