"""Check every message to the engine, so that what passes cannot break the scheduler or a kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foveal_shared.messages import Pixels, Submit
from foveal_shared.sampling import Pooling, check_sampling


@dataclass(frozen=True, kw_only=True)
class Validator:
    """Each check raises `ValueError` with the reason."""

    vocab_size: int
    max_model_len: int
    # The rows that the encoder gives for these pixels. `None` for a model that reads only text.
    rows_for: Callable[[Pixels], int] | None
    attends: bool = False  # the model has cross-attention
    has_two_towers: bool = False  # the model gives a vector for a text or for a picture, and no tokens

    def check_submit(self, submit: Submit) -> None:
        check_sampling(submit.sampling, self.vocab_size)
        length, max_tokens = len(submit.tokens), submit.sampling.max_tokens
        if max_tokens is None or submit.sampling.seed is None:
            raise ValueError("max_tokens and seed must be given")
        if not length:
            raise ValueError("the prompt is empty")
        if length + max_tokens > self.max_model_len:
            raise ValueError(
                f"{length} tokens and {max_tokens} to generate exceed the context of {self.max_model_len}"
            )
        if submit.generated and len(submit.generated) >= max_tokens:
            raise ValueError(f"{len(submit.generated)} of {max_tokens} tokens are generated already")
        for tokens in filter(None, (submit.tokens, submit.generated, submit.prediction)):
            if min(tokens) < 0 or max(tokens) >= self.vocab_size:
                raise ValueError(f"the request has a token id outside 0 to {self.vocab_size - 1}")
        self._check_spans(submit)
        self._check_alignment(submit)
        self._check_pooling(submit)
        self.check_pixels(submit.pixels)

    def check_pixels(self, sent: Sequence[Pixels]) -> None:
        for pixels in sent:
            if self.rows_for is None:
                raise ValueError("the model takes no media")
            rows = self.rows_for(pixels)
            if rows != pixels.unit.rows:
                raise ValueError(
                    f"a unit is said to have {pixels.unit.rows} rows, but its pixels give {rows}"
                )
            if pixels.data.nbytes != math.prod(pixels.shape):
                raise ValueError(f"{pixels.data.nbytes} bytes are not pixels of shape {pixels.shape}")
            channels = pixels.shape[-3] if len(pixels.shape) >= 3 else 0
            finite = all(map(math.isfinite, pixels.mean + pixels.std))
            if not (len(pixels.mean) == len(pixels.std) == channels and finite and all(pixels.std)):
                raise ValueError(f"mean and std must be {channels} finite numbers each, and std not zero")

    def _check_alignment(self, submit: Submit) -> None:
        if (aligned := submit.sampling.alignment) and not (
            self.attends
            and not submit.sampling.max_tokens
            and 0 <= aligned.first < len(submit.tokens)
            and 0 < aligned.rows <= submit.units[0].rows
        ):
            raise ValueError(
                "an alignment needs cross-attention, max_tokens at 0, and tokens and rows that exist"
            )

    def _check_pooling(self, submit: Submit) -> None:
        pooling = submit.sampling.pooling
        if pooling and (submit.sampling.max_tokens or self.attends):
            raise ValueError("pooling needs max_tokens at 0, and a model without cross-attention")
        if self.has_two_towers and (pooling != Pooling() or (submit.spans and len(submit.tokens) > 1)):
            raise ValueError("the model only pools the last row of a text, or of one picture")

    def _check_spans(self, submit: Submit) -> None:
        if submit.units and self.rows_for is None:
            raise ValueError("the model takes no media")
        if self.attends:
            if len(submit.units) != 1 or submit.spans:
                raise ValueError("the model takes one unit and no span")
            return
        placed = [0] * len(submit.units)
        position = 0
        for span in submit.spans:
            if span.length < 1 or span.start < position or span.end > len(submit.tokens):
                raise ValueError(f"{span} is empty, out of order or outside the prompt")
            if not 0 <= span.unit < len(placed) or span.row != placed[span.unit]:
                raise ValueError(f"{span} does not continue one of the {len(placed)} units")
            if span.grid and not (0 < span.grid.columns <= span.length and 0 <= span.grid.time < 2**31):
                raise ValueError(f"{span} has a grid that is out of range")
            placed[span.unit] += span.length
            position = span.end
        for index, (unit, rows) in enumerate(zip(submit.units, placed, strict=True)):
            if rows != unit.rows or not rows:
                raise ValueError(f"unit {index} has {unit.rows} rows, but its spans take {rows}")
