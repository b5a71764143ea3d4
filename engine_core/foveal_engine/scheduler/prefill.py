"""Cut the next chunk of one request's prompt to fit a budget, with the encoding that it needs."""

import math
from collections.abc import Sequence

from foveal_engine.scheduler.batch import PENDING, Align, Batch, Chunk, Encode, Feed, Score
from foveal_engine.scheduler.cache.encoder import EncoderCache, Entry
from foveal_engine.scheduler.request import Request
from foveal_shared.messages import Unit


def chunk_of(request: Request, end: int, feeds: list[Feed]) -> Chunk:
    """The request's next positions, up to `end`."""
    start = request.computed
    is_last, alignment = end == len(request.tokens), request.sampling.alignment
    shift, axes = request.positions.between(start, end)
    return Chunk(
        request.id,
        start,
        request.tokens[start:end],
        request.tables,
        feeds,
        draw=request.draw if is_last and request.draws else None,
        shift=shift,
        axes=axes,
        context=request.context,
        score=_score(request, end) if request.lacks_scores else None,
        copies=request.copies,
        align=Align(request.tokens, alignment) if alignment and is_last else None,
        pool=request.sampling.pooling if is_last or request.pools_every_row else None,
        adapter=request.adapter,
    )


def pending_chunk(request: Request) -> Chunk:
    """The position of the token that the step before will draw."""
    return Chunk(
        request.id,
        len(request.tokens),
        (PENDING,),
        request.tables,
        draw=request.draw,
        shift=request.positions.shift,
        context=request.context,
        adapter=request.adapter,
    )


def _score(request: Request, end: int) -> Score | None:
    """Each position scores the token after it. Those scored before a preemption are not scored again."""
    first = len(request.scores)
    tokens = request.tokens[first + 1 : min(end + 1, request.prompt_length)]
    return Score(first - request.computed, tokens, request.sampling.prompt_logprobs or 0) if tokens else None


class Prefiller:
    """Cuts prompts into chunks and encoder stages. Every cost is in decoder tokens."""

    def __init__(self, entries: EncoderCache, whole_spans: bool, whole_prompts: bool) -> None:
        self._entries = entries
        self._whole_spans, self._whole_prompts = whole_spans, whole_prompts

    def cost(self, request: Request) -> float:
        """The work between the request and its next token."""
        absent = (unit for unit in request.units_from(request.computed) if unit not in self._entries)
        return request.remaining + sum(self._entries.work_for(unit.rows).cost for unit in absent)

    def cost_of(self, encodes: Sequence[Encode], chunks: Sequence[Chunk]) -> float:
        return sum(encode.cost for encode in encodes) + sum(len(chunk.tokens) for chunk in chunks)

    def advance(self, request: Request, batch: Batch, budget: int) -> int:
        """Add as much of the request to the batch as the budget allows, and return what that spends."""
        return budget - self._add(request, batch, budget)

    def _add(self, request: Request, batch: Batch, budget: int) -> int:
        """Add text and spans in the prompt's order, and return the budget that is left."""
        if request.context_unit and request.lacks_context:
            entry = self._pin(request, request.context_unit)
            if entry is None or not (budget := self._encode(request, entry, batch, budget)):
                return budget
            request.context = entry
        end = request.computed
        feeds = []
        for span in request.spans_from(end):
            text = min(max(span.start - end, 0), budget)
            end, budget = end + text, budget - text
            if budget == 0 or (entry := self._pin(request, request.units[span.unit])) is None:
                break
            budget = self._encode(request, entry, batch, budget)
            if budget == 0:
                break
            rows = span.end - end if self._whole_spans else min(span.end - end, budget)
            feeds.append(Feed(entry, span.row + end - span.start, end - request.computed, rows))
            end, budget = end + rows, max(budget - rows, 0)
        else:
            text = len(request.tokens) - end
            text = text if self._whole_prompts else min(text, budget)
            end, budget = end + text, max(budget - text, 0)
        if end > request.computed:
            (batch.skipped if request.only_encodes else batch.chunks).append(chunk_of(request, end, feeds))
        return budget

    def _pin(self, request: Request, unit: Unit) -> Entry | None:
        if unit not in request.pinned and (entry := self._entries.pin(unit, request.inputs.get(unit))):
            request.pinned[unit] = entry
        return request.pinned.get(unit)

    def _encode(self, request: Request, entry: Entry, batch: Batch, budget: int) -> int:
        """Add the stages that fit, and at least one. Returns the budget left, or 0 if stages remain."""
        if not entry.stages_left:
            return budget
        fitting = int(budget * entry.work.stages / max(entry.work.cost, 1))
        stages = range(entry.stage, entry.stage + min(max(fitting, 1), entry.stages_left))
        adapter = request.adapter if request.adapter and request.adapter.tower_key else None
        encode = Encode(entry, stages, adapter)
        batch.encodes.append(encode)
        entry.stage = encode.stages.stop
        if entry.stages_left:
            return 0
        request.encoded_tokens += entry.unit.rows
        return max(budget - math.ceil(encode.cost), 0)
