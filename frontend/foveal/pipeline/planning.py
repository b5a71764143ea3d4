"""Read a prompt's media, and have the model's family plan what each item costs. No pixel is decoded."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast, get_args

import msgspec
from msgspec.structs import replace

from foveal.errors import StartError, bad_request, quoted
from foveal.media.content import Animation, Clip, Content, FrameList, Header, Picture, Size, Sound
from foveal.media.item import MAX_ROWS, Kind, MediaError, MediaPart, Modality, Plan, blamed_on, in_page
from foveal.media.processor import MediaProcessor
from foveal.media.resolver import OptionResolver
from foveal.media.transforms.processor import Processing
from foveal.media.transforms.tiling import Tiling
from foveal.media.transforms.views import Views
from foveal.media.units import Item
from foveal.media.workers.jobs import Probe
from foveal.models.families.base import Family, Planners
from foveal.models.families.resolution import OwnResolution
from foveal.runtime.admission import Reservation
from foveal.runtime.tasks import gather_in_order
from foveal_shared.config import Budget
from foveal_shared.keys import ItemKey, digest

logger = logging.getLogger(__name__)

_FETCHES_AT_ONCE = 32  # for one request
_DEFAULT_LIMIT = 1024  # of items of one kind in a prompt


class Identified(NamedTuple):
    part: MediaPart
    content: Content
    header: Header

    def as_still(self) -> "Identified":
        """Take an animation that was sent as an image for its first frame."""
        return self._replace(header=self.header.size) if isinstance(self.header, Animation) else self


class MediaPlanner:
    def __init__(self, family: Family | None, processor: MediaProcessor, lowers_images: bool = True) -> None:
        self._processor, self._lowers_images = processor, lowers_images
        self._planners = family.planners if family else {}

    def adjust_for_counts(self, media: Sequence[Identified]) -> list[Identified]:
        """Adjust the options of one prompt's parts. Some families give an item less when there are many."""
        counts = Counter(found.part.modality for found in media)

        def adjusted(part: MediaPart) -> MediaPart:
            planner = self._planners[part.modality]
            return replace(part, options=planner.for_item_count(part.options, counts[part.modality]))

        return [found._replace(part=adjusted(found.part)) for found in media]

    async def identify(
        self, parts: Iterable[MediaPart], tenant: bytes, reservation: Reservation
    ) -> list[Identified]:
        """Read a request's parts and their headers, all at once."""
        reservation.trace.enter("identify")
        slots = asyncio.Semaphore(_FETCHES_AT_ONCE)

        async def identify(part: MediaPart) -> Identified:
            planner = self._planners.get(part.modality)  # a model that reads only text takes documents too
            with blamed_on(part.param):
                probe = Probe(part.kind, bool(planner and planner.needs_frame_size))
                content, header = await self._processor.read(part, probe, tenant, reservation, slots)
                is_image = isinstance(header, Size)
                if planner and is_image and (question := planner.question(header, part.options)):
                    await self._processor.measure(question)  # in parallel here; `plan` finds it cached
                if part.time_range and isinstance(header, Clip):
                    header = part.time_range.of_clip(header)
                return Identified(part, content, header)

        return await gather_in_order(map(identify, parts))

    def may_lower(self, part: MediaPart) -> bool:
        """Whether it is an image at its own resolution, for which nobody stated a budget."""
        planner = self._planners[part.modality]
        return self._lowers_images and isinstance(planner, OwnResolution) and not part.has_budget

    def with_budget(self, part: MediaPart, most_pixels: int | None) -> MediaPart:
        """Return the part with its size fixed, so that nothing lowers it further."""
        planner, options = self._planners[part.modality], part.options
        if most_pixels and isinstance(planner, OwnResolution):
            options = planner.within(options, most_pixels)
        return replace(part, options=options, has_budget=True)

    async def plan(self, part: MediaPart, header: Header, most_pixels: int | None = None) -> Plan:
        """Plan a part. `most_pixels` is for one that `may_lower`."""
        planner, options = self._planners[part.modality], self.with_budget(part, most_pixels).options
        with blamed_on(part.param), in_page(part.page_index):
            question = planner.question(header, options)
            return planner.plan(await self._processor.measure(question) if question else header, options)

    def item(self, found: Identified, plan: Plan, tenant: bytes) -> Item:
        part, content, header = found
        scope = digest(tenant, msgspec.msgpack.encode(plan.transform))
        if (page := part.page) and page.size and not page.has_dpi:
            transform = cast(Processing | Tiling | Views, plan.transform)
            page = replace(page, size=transform.source_size(page.size))
            part = replace(part, page=page)
        first = header.first if isinstance(header, Clip) else 0
        start = header.start if isinstance(header, Sound) else 0
        pictures = []
        for number in (first + frame for frame in plan.frames):
            if isinstance(content, FrameList):
                file, frame, listed = content.frames[number], None, number
            else:
                file, frame, listed = content, number if part.modality == "video" else None, None
            key = digest(scope, file.key, repr(page or start or frame).encode())
            pictures.append(Picture(key, file, frame, page, start, listed))
        item_key = ItemKey(digest(*(picture.key for picture in pictures)))
        # A data URL is as large as its content, so the content replaces it.
        item = Item(replace(part, source=content), item_key, tenant, tuple(pictures), plan, self._processor)
        return item.with_tiles_of(part.tile_sources) if part.tile_sources else item


class ItemLimits:
    """`--limit-mm-per-prompt`: how many items of each kind one prompt may have."""

    def __init__(self, given: Mapping[str, object] | None) -> None:
        """As in vLLM, a limit is a number, or a dict with a `count`."""
        self._limits: dict[str, int] = {}
        for kind, value in (given or {}).items():
            limit = value.get("count", _DEFAULT_LIMIT) if isinstance(value, Mapping) else value
            if kind not in (kinds := get_args(Kind)):
                raise StartError(f"limit_mm_per_prompt has {quoted(kind)}; use {', '.join(kinds)}")
            if type(limit) is not int or limit < 0:
                raise StartError(f"limit_mm_per_prompt.{kind} must be a count, but is {quoted(limit)}")
            self._limits[kind] = limit

    def of(self, kind: Kind) -> int:
        return self._limits.get(kind, _DEFAULT_LIMIT)

    def check(self, parts: Iterable[MediaPart], param: str) -> None:
        for kind, count in Counter(part.modality if part.page else part.kind for part in parts).items():
            if count > (limit := self.of(kind)):
                raise bad_request(
                    param, f"has {count} {kind}s, above the limit of {limit} (--limit-mm-per-prompt)"
                )


def derive_budgets(planners: Planners, options: OptionResolver) -> dict[Modality, Budget]:
    """Find the most that one item can cost under the server's options. This sizes the engine's caches."""
    budgets = {}
    for modality, planner in planners.items():
        try:
            most = planner.budget(options.resolve(modality, [], "mm_processor_kwargs"))
        except MediaError as error:
            raise StartError(f"under mm_processor_kwargs, a large {modality} {error}") from error
        budget = budgets[modality] = Budget(min(most.tokens, MAX_ROWS), most.unit_rows, most.frames)
        frames = f", {budget.frames} frames" if modality == "video" else ""
        logger.info(
            "%s budget: %d tokens%s, %d tokens a unit", modality, budget.tokens, frames, budget.unit_rows
        )
    return budgets
