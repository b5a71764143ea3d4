"""Derive from the server's effective options the most that one item of each modality can take."""

import logging
from collections.abc import Mapping
from typing import Any

from foveal.errors import StartError
from foveal.media.item import MAX_ROWS, MediaError, Modality
from foveal.media.options import OptionResolver
from foveal.models.families.base import Planner
from foveal_shared.config import Budget

logger = logging.getLogger(__name__)


def derive_budgets(
    planners: Mapping[Modality, Planner[Any, Any]], book: OptionResolver
) -> dict[Modality, Budget]:
    """They size the engine, and bind no request. Raises `StartError`."""
    budgets = {}
    for modality, planner in planners.items():
        try:
            most = planner.budget(book.resolve(modality, [], "mm_processor_kwargs"))
        except MediaError as error:
            raise StartError(f"under mm_processor_kwargs, a large {modality} {error}") from error
        budget = budgets[modality] = Budget(min(most.tokens, MAX_ROWS), most.unit_rows, most.frames)
        frames = f", {budget.frames} frames" if modality == "video" else ""
        logger.info(
            "%s budget: %d tokens%s, %d tokens a unit", modality, budget.tokens, frames, budget.unit_rows
        )
    return budgets
