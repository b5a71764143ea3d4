"""Read a prompt's media, and have the model's family plan what each item costs. No pixel is decoded."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from foveal.media.content import Content, FrameList
from foveal.media.item import Item, MediaPart, Picture, blamed_on
from foveal.media.processor import MediaProcessor
from foveal.models.families.base import Family
from foveal.runtime.admission import Reservation
from foveal.runtime.tasks import gather_in_order
from foveal_shared.keys import ItemKey, digest

_FETCHES_AT_ONCE = 32  # for one request


class MediaPlanner:
    def __init__(self, family: Family | None, processor: MediaProcessor) -> None:
        self.processor = processor
        self._planners = family.planners if family else {}

    def together(self, parts: Sequence[MediaPart]) -> list[MediaPart]:
        """Adjust the options of one prompt's parts. Some families give an item less when there are many."""
        counts = Counter(part.modality for part in parts)
        return [
            replace(
                part,
                options=self._planners[part.modality].for_item_count(part.options, counts[part.modality]),
            )
            for part in parts
        ]

    async def identify(
        self, parts: Iterable[MediaPart], tenant: bytes, reservation: Reservation
    ) -> list[tuple[Content, Any]]:
        """Read a request's parts, all at once. Each comes back with the facts that its planner takes."""
        reservation.trace.enter("identify")
        slots = asyncio.Semaphore(_FETCHES_AT_ONCE)

        async def identify(part: MediaPart) -> tuple[Content, Any]:
            planner = self._planners[part.modality]
            with blamed_on(part.param):
                content, facts = await self.processor.read(
                    part, tenant, reservation, slots, planner.needs_frame_size
                )
                question = planner.question(facts, part.options)
                return content, facts if question is None else await self.processor.measure(question)

        return await gather_in_order(map(identify, parts))

    def plan(self, part: MediaPart, content: Content, facts: object, tenant: bytes) -> Item:
        with blamed_on(part.param):
            plan = self._planners[part.modality].plan(facts, part.options)
        scope = digest(tenant, msgspec.msgpack.encode(plan.transform))
        pictures = []
        for number in plan.frames:
            file = content.frames[number] if isinstance(content, FrameList) else content
            frame = number if file is content and part.modality == "video" else None
            pictures.append(Picture(digest(scope, file.key, repr(frame).encode()), file, frame))
        key = ItemKey(digest(*(picture.key for picture in pictures)))
        # A data URL is as large as its content, so the content replaces it.
        return Item(replace(part, source=content), key, tenant, tuple(pictures), plan)
