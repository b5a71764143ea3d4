"""Choose the resolution of the images for which nobody stated a budget.

Some families take an image at its own resolution, so a phone photo is over 10,000 tokens. Such images share
one limit on their pixels: a cap on a CPU, or less if the prompt would not leave room for an answer. The limit
depends on the prompt and the server, and never on `max_tokens`, so a count beforehand is exact.
"""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from foveal.media.content import Header
from foveal.media.item import MediaPart, Plan
from foveal.media.resolver import OptionResolver
from foveal.models.families.base import Planners
from foveal.models.families.resolution import OwnResolution
from foveal.pipeline.planning import Identified, MediaPlanner

logger = logging.getLogger(__name__)

CPU_PIXELS = 2_097_152
# The limits to try, falling. They are few, so an image seldom changes, and stays cached, as its chat grows.
_STEPS = [quarters * 2**power for power in range(24, 11, -1) for quarters in (6, 4)]
_LEAST_PAGE_PIXELS = 2**19  # about 72 dpi; pages that do not fit at this size would be unreadable
_ANSWER_SHARE, _MOST_ANSWER_TOKENS = 1 / 4, 8192  # of what the rest of the prompt leaves


def log_cpu_cap(planners: Planners, options: OptionResolver) -> None:
    """Log the cap, if it applies under the server's options."""
    if isinstance(planner := planners.get("image"), OwnResolution):
        part = options.settle(MediaPart("image", None, "mm_processor_kwargs", None), [])
        if not part.has_budget and planner.within(part.options, CPU_PIXELS) != part.options:
            logger.info("on a CPU an image stops at %d pixels, unless max_pixels is set", CPU_PIXELS)


class PixelLimit:
    """The limit for one prompt. `pixels` is None while its images keep the model's own budget."""

    def __init__(
        self, planner: MediaPlanner, media: Sequence[Identified], cap: int | None, context: int
    ) -> None:
        self.pixels = self._cap = cap
        self._planner, self._context = planner, context
        self._images = [(part, header) for part, _, header in media if planner.may_lower(part)]
        self._counts: dict[int | None, int] = {}
        self._plans: dict[tuple[str, Header, int | None], Plan] = {}  # a document's pages share a few

    async def fit(self, prompt_tokens: int | None = None) -> bool:
        """Take the largest limit at which the prompt fits, or else the smallest. Returns whether it fell.

        `prompt_tokens` is the prompt's length at the present limit. Without it, only the images are counted.
        """
        if not self._images:
            return False
        tokens = await self._count(self.pixels)
        free = self._context - (0 if prompt_tokens is None else prompt_tokens - tokens)
        room = free - min(int(free * _ANSWER_SHARE), _MOST_ANSWER_TOKENS)
        steps = [step for step in _STEPS if self.pixels is None or step < self.pixels]
        if tokens <= room or free <= 0 or not steps:
            return False
        first, last = 0, len(steps) - 1
        while first < last:
            middle = (first + last) // 2
            first, last = (first, middle) if await self._count(steps[middle]) <= room else (middle + 1, last)
            await asyncio.sleep(0)  # a thousand images would hold up other streams
        self.pixels = steps[first]
        return True

    async def plan(self, part: MediaPart, header: Header) -> Plan:
        """Plan any part of the prompt, within the limit if that applies to it."""
        usual = await self._within(part, header, None)
        if self.pixels is None or not self._planner.may_lower(part):
            return usual
        plan = await self._within(part, header, self.pixels)
        before, after = sum(usual.unit_rows), sum(plan.unit_rows)
        if after >= before:
            return usual
        cause = f"to fit the context of {self._context} tokens"
        if self.pixels == self._cap:
            cause = f"since on a CPU an image stops at {self._cap} pixels"
        advice = "set max_pixels to choose its size"
        return replace(plan, lowered=f"was lowered from {before} to {after} tokens, {cause}; {advice}")

    async def _within(self, part: MediaPart, header: Header, pixels: int | None) -> Plan:
        if part.page is None:
            return await self._planner.plan(part, header, pixels)
        if (key := (part.param, header, pixels and max(pixels, _LEAST_PAGE_PIXELS))) not in self._plans:
            self._plans[key] = await self._planner.plan(part, *key[1:])
        return self._plans[key]

    async def _count(self, pixels: int | None) -> int:
        if pixels not in self._counts:
            plans = (self._within(part, header, pixels) for part, header in self._images)
            self._counts[pixels] = sum([len((await plan).tokens) for plan in plans])
        return self._counts[pixels]
