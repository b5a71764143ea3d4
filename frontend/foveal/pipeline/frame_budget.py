"""Lower the server's video budget to the largest frame that the engines' GPUs can encode."""

import logging
from bisect import bisect_right

from foveal.errors import RequestError
from foveal.media.item import MAX_PIXELS, MediaError
from foveal.media.options import Stated
from foveal.media.resolver import Level, OptionResolver
from foveal.models.families.base import Planners

logger = logging.getLogger(__name__)

_PARAM = "mm_processor_kwargs.videos_kwargs.max_pixels"
_STEP = 4096  # pixels


def lower_video_budget(planners: Planners, options: OptionResolver, most_rows: int) -> None:
    """Add the largest `max_pixels` that keeps a unit within `most_rows` to the server's options."""
    # `max_pixels` would discard it, and in some families it bounds the whole clip.
    kept = {name: o for name, o in options.stated_by_server("video").items() if name == "size.longest_edge"}

    def level(pixels: int) -> Level:
        return {"video": kept | {"max_pixels": Stated(pixels, _PARAM)}}

    def rows(pixels: int) -> int:
        try:
            return planners["video"].budget(options.resolve("video", [level(pixels)], _PARAM)).unit_rows
        except (MediaError, RequestError):  # too few for any frame
            return 0

    candidates = range(_STEP, MAX_PIXELS, _STEP)
    pixels = candidates[max(bisect_right(candidates, most_rows, key=rows) - 1, 0)]
    if not 0 < rows(pixels) <= most_rows:
        logger.warning("no max_pixels makes every frame fit the GPU, so clips with large frames will fail")
        return
    options.add_server_level(level(pixels))
    logger.warning("larger frames do not fit the GPU, so videos_kwargs.max_pixels is lowered to %d", pixels)
