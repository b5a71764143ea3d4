"""Draw a step's tokens, and keep each draft that is the very token that was drawn in its place."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from foveal_engine.kernels.cuda.copies import rows_of
from foveal_engine.scheduler.batch import Chunk, Draw, Result, Sample
from foveal_engine.worker.penalties import has_penalty
from foveal_engine.worker.sampler import sample

NOT_FINITE = "the model's logits are not finite; try a wider --dtype"


def draw_tokens(logits: Tensor, chunks: Sequence[Chunk], result: Result) -> None:
    """A chunk has a row of logits before each of its drafts, and one after the last.

    Rows are drawn in rounds, each only once the drafts before it are kept. So a grammar or a penalty never
    sees a token that is taken back. A GPU draws all of a chunk's rows at once where there is neither.
    """
    firsts = accumulate((1 + chunk.drafts for chunk in chunks), initial=0)
    going = [(chunk, first, 0) for chunk, first in zip(chunks, firsts, strict=False)]
    while going:
        rows = [
            (chunk, first, kept)
            for chunk, first, start in going
            for kept in range(start, (start if logits.is_cpu or _needs_rounds(chunk) else chunk.drafts) + 1)
        ]
        wanted = rows_of(logits, [first + kept for _, first, kept in rows])
        samples = sample(wanted, [_draw_after(chunk, kept) for chunk, _, kept in rows])
        due = {first: start for _, first, start in going}
        for (chunk, first, kept), drawn in zip(rows, samples, strict=True):
            if due[first] == kept:
                due[first] = kept + 1 if record(chunk, drawn, result, kept) else -1
        going = [(chunk, first, due[first]) for chunk, first, _ in going if due[first] > 0]


def record(chunk: Chunk, drawn: Sample | None, result: Result, kept: int = 0) -> bool:
    """Note what was drawn after so many drafts, and say whether it is the next of them.

    A failure after a draft only ends the step. The next one meets it again, and reports it.
    """
    assert chunk.draw, "no other chunk has logits"
    request_id, error = chunk.request_id, chunk.draw.processor and chunk.draw.processor.error
    if drawn and not error:
        if kept:
            result.accepted.setdefault(request_id, []).append(result.samples[request_id])
        result.samples[request_id] = drawn
        return kept < chunk.drafts and drawn.token == chunk.tokens[1 + kept]
    if not kept:
        (result.stuck if error else result.failed_requests)[request_id] = error or NOT_FINITE
    return False


def _draw_after(chunk: Chunk, kept: int) -> Draw:
    assert chunk.draw, "no other chunk has logits"
    if not kept:
        return chunk.draw
    return replace(chunk.draw, tokens=[*chunk.draw.tokens, *chunk.tokens[1 : 1 + kept]])


def _needs_rounds(chunk: Chunk) -> bool:
    """Whether a grammar or a penalty would remember a draft that is then rejected."""
    return bool(chunk.drafts and chunk.draw and (chunk.draw.processor or has_penalty(chunk.draw)))
