"""What the families share whose tower takes squares of one size."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from foveal.media.content import Clip, Size
from foveal.media.options import BUDGET_KEYS, Key, Stated, fixed, values_of
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Facts, Options, Planner
from foveal.models.families.frames import FRAME_KEYS, Sampling
from foveal.models.families.layout import Layout


def square_defaults(processor: Any, config: Any, rows: int, *names: str) -> Defaults:
    """`rows` are those of one square. Its side is the weights' own, whatever the processor's file says."""
    side = config.vision_config.image_size
    return {
        **pixel_defaults(processor, *names),
        "tile": side if isinstance(side, int) else side[0],
        "rows": rows,
    }


class SquarePlanner(Planner[Facts, Options]):
    own_keys: ClassVar[Mapping[str, Key]] = {}

    def __init__(self, defaults: Defaults, layout: Layout) -> None:
        self._defaults, self._layout = defaults, layout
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
            **self.own_keys,
        }

    def _views(self, given: Mapping[str, Any]) -> Views:
        return Views.of(self._defaults, given, self._tile)

    def _tiles_within(self, given: Mapping[str, Any], most: int) -> int:
        """How many squares `max_pixels` allows, but at least one."""
        return max(min(given.get("max_pixels", most * self._tile**2) // self._tile**2, most), 1)


class FrameOptions(Struct, frozen=True):
    views: Views
    sampling: Sampling


class SquareVideos(SquarePlanner[Clip, FrameOptions]):
    """A frame is always one square, so `max_pixels` moves no count."""

    own_keys: ClassVar[Mapping[str, Key]] = FRAME_KEYS

    def resolve(self, stated: Mapping[str, Stated]) -> FrameOptions:
        given, defaults = values_of(stated), self._defaults
        sampling = self.sampling_kind(given).of(
            given, usual_fps=defaults["fps"], usual_frames=defaults["num_frames"]
        )
        return FrameOptions(self._views(given).taking((self._square,)), sampling)

    def sampling_kind(self, given: Mapping[str, Any]) -> type[Sampling]:
        return Sampling
