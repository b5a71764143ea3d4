"""A request's state inside the engine."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal_engine.scheduler.batch import Draw, LogitsProcessor, Sample
from foveal_engine.scheduler.cache.encoder import Entry, Rows
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, block_key
from foveal_engine.scheduler.drafts import Drafter
from foveal_engine.scheduler.positions import Positions
from foveal_shared.constraints import Grammar
from foveal_shared.keys import BlockKey, digest
from foveal_shared.messages import NO_TOKEN, FinishReason, Logprobs, Pixels, Span, Submit, Token, Unit, Work
from foveal_shared.sampling import SamplingParams


class Request:
    """One choice of one prompt. Its spans are in order and never overlap, as validation has checked."""

    def __init__(
        self, request_id: str, submit: Submit, arrival: int, processor: LogitsProcessor | None = None
    ) -> None:
        self.id = request_id
        self.arrival = arrival
        self.sampling = submit.sampling
        self.choice = submit.choice
        self.adapter = submit.adapter
        self._root_key = b"tenant:" + submit.tenant
        if submit.adapter and submit.adapter.decoder_key:
            self._root_key = b"adapter:" + digest(submit.tenant, submit.adapter.decoder_key)
        self.owner, self.group = submit.owner, (submit.owner, submit.group)
        self.is_background = submit.is_background
        self.units = submit.units
        self.spans = submit.spans
        self.item_ends = submit.item_ends or tuple(span.end for span in submit.spans[-1:])
        # The unit that every position attends to, in a model with cross-attention.
        self.context_unit = submit.units[0] if submit.units and not submit.spans else None
        self.positions = Positions(submit.spans)
        self.tokens = [*submit.tokens, *submit.generated]
        self.prompt_length = len(submit.tokens)
        text_start = submit.spans[-1].end if submit.spans else 0
        self.draw = Draw(
            self.sampling, self.choice, self.tokens, self.prompt_length, processor, text_start=text_start
        )
        self.drafter = Drafter(self.tokens, self.prompt_length, submit.prediction)
        self.kv_transfer_params = _transfer_params(submit.sampling, "kv_transfer_params")
        self.ec_transfer_params = _transfer_params(submit.sampling, "ec_transfer_params")
        # Only these three values are read. Other keys in the dicts are meant for other engines.
        kv, ec = self.kv_transfer_params or {}, self.ec_transfer_params or {}
        self.only_encodes = ec.get("encode_only") is True and not (self.context_unit or submit.generated)
        self.takes_over_kv = kv.get("do_remote_prefill") is True
        self.hands_over_kv = kv.get("do_remote_decode") is True and not self.only_encodes
        is_brief = self.sampling.max_tokens in (0, 1) and not self.sampling.pooling
        self.hands_over_units = bool(self.spans) and (self.only_encodes or is_brief)
        # A resumed choice has sent its prompt's scores with its first token.
        resumed = bool(submit.generated)
        self.wants_scores = self.sampling.prompt_logprobs is not None and not (resumed or self.only_encodes)

        self.computed = 0  # positions that have been through the decoder, or were found in the cache
        self.scores: list[Logprobs] = []  # of the prompt's tokens, from the second on
        self.vector: NDArray[np.float32] | None = None  # the sum of its chunks' pooled vectors
        self.tables: list[list[int]] = []  # its blocks for each group of layers; empty while it holds none
        self.held_blocks = 0
        # Blocks to copy, from and to. It holds each source until its next chunk has run.
        self.copies: list[tuple[int, int]] = []
        self.pinned: dict[Unit, Entry] = {}
        self.context: Entry | None = None  # that of `context_unit`, once it is pinned and encoded
        self.inputs: dict[Unit, Pixels | Rows] = {}
        self.asked: list[Unit] = []
        # What the store had when it was last asked.
        self.blocks_in_store = 0  # how many of its first blocks it could skip with the store's help
        self.partial_blocks: set[int] = set()  # those stored without the sliding layers
        self.units_in_store: set[Unit] = set()
        self.most_work: int | None = None  # in one step; set once a chunk has run the device out of memory
        self.turn = 0  # tokens drawn since it got its slot
        self.paused_at = 0  # the step at which it last gave its slot to another

        self.cached_tokens: int | None = None  # set once, when the request first runs
        self.encoded_tokens = 0
        self.encoder_seconds = self.decoder_seconds = 0.0

        self._submitted_length = len(self.tokens)
        self._block_keys: list[BlockKey] = []
        self._consumed_at = {self.units[span.unit]: span.end for span in self.spans}

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def prompt_blocks(self) -> int:
        """How many blocks the prompt fills completely."""
        return self.prompt_length // BLOCK_TOKENS

    @property
    def resumable_blocks(self) -> int:
        """How many blocks the same prompt could skip. Its last token's logits are needed."""
        return (self.prompt_length - 1) // BLOCK_TOKENS

    @property
    def decoding(self) -> bool:
        return self.remaining == 1 and self.computed >= self.prompt_length and not self.lacks_context

    @property
    def draws(self) -> bool:
        return bool(self.sampling.max_tokens) and not self.only_encodes

    @property
    def lacks_scores(self) -> bool:
        return self.wants_scores and len(self.scores) < self.prompt_length - 1

    @property
    def pools_every_row(self) -> bool:
        """Whether it wants the mean of all its rows. A cached block has none, so it takes no prefix hit."""
        return self.sampling.pooling is not None and self.sampling.pooling.mode == "mean"

    @property
    def lacks_context(self) -> bool:
        return self.context is None and self.context_unit is not None

    @property
    def next_unit(self) -> Unit | None:
        """The unit that the next position needs, if any."""
        span = next(self.spans_from(self.computed), None)
        return self.units[span.unit] if span and span.start <= self.computed else self.context_unit

    @property
    def constraint_field(self) -> str | None:
        constraint = self.sampling.constraint
        return constraint.field if isinstance(constraint, Grammar) else None

    @property
    def tokens_to_draw(self) -> int:
        """How many more tokens it gets, unless a stop token comes first."""
        assert self.sampling.max_tokens is not None, "validation refuses a request without it"
        return self.prompt_length + self.sampling.max_tokens - len(self.tokens)

    def spans_from(self, position: int) -> Iterator[Span]:
        """The spans that have rows at or after `position`."""
        first = bisect_right(self.spans, position, key=lambda span: span.end)
        return (self.spans[index] for index in range(first, len(self.spans)))

    def units_from(self, position: int) -> list[Unit]:
        if self.context_unit:
            return [self.context_unit]
        return list(dict.fromkeys(self.units[span.unit] for span in self.spans_from(position)))

    def has_consumed(self, unit: Unit) -> bool:
        return unit != self.context_unit and self._consumed_at.get(unit, 0) <= self.computed

    def block_key(self, index: int) -> BlockKey:
        """The key of a full block: a chain over the tenant, the adapter, the tokens and their units.

        The store's entries are named after it, so it is part of the store's format.
        """
        while len(self._block_keys) <= index:
            start = len(self._block_keys) * BLOCK_TOKENS
            self._block_keys.append(self.key_up_to(start + BLOCK_TOKENS))
        return self._block_keys[index]

    def key_up_to(self, end: int) -> BlockKey:
        """The key of the block that has the position before `end`, as far as that position."""
        index = (end - 1) // BLOCK_TOKENS
        parent, start = self.block_key(index - 1) if index else self._root_key, index * BLOCK_TOKENS
        return block_key(parent, self.tokens[start:end], self._media_between(start, end))

    def media_ends(self, index: int) -> list[int]:
        """Where spans end inside a block."""
        ends = (span.end for span in self.spans_from(index * BLOCK_TOKENS))
        return list(takewhile(lambda end: end < (index + 1) * BLOCK_TOKENS, ends))

    def _media_between(self, start: int, end: int) -> Iterator[bytes]:
        if self.context_unit:
            yield self.context_unit.key
        for span in self.spans_from(start):
            if span.start >= end:
                break
            yield self.units[span.unit].key
            grid = (span.grid.columns, span.grid.time, span.grid.continues) if span.grid else ()
            yield b" ".join(b"%d" % number for number in (span.start, span.length, span.row, *grid))

    def take(self, sample: Sample) -> Token:
        """Add a generated token, and give its event. `NO_TOKEN` only ends the request."""
        is_first = len(self.tokens) == self._submitted_length
        work = Work(self.encoder_seconds, self.decoder_seconds) if is_first else None
        if sample.token != NO_TOKEN:
            self.tokens.append(sample.token)
            self.turn += 1
        vector = None
        if self.vector is not None:
            vector = (self.vector / (self.prompt_length if self.pools_every_row else 1)).tobytes()
        return Token(
            self.id,
            sample.token,
            sample.logprobs,
            self._finish_reason(sample.token),
            self.cached_tokens or 0,
            self.encoded_tokens,
            work=work,
            prompt_logprobs=self.scores if is_first and self.wants_scores else None,
            aligned_rows=sample.aligned_rows,
            vector=vector,
        )

    def _finish_reason(self, token: int) -> FinishReason | None:
        if self.only_encodes or token in self.sampling.stop_token_ids:
            return "stop"
        return None if self.tokens_to_draw else "length"


def _transfer_params(sampling: SamplingParams, key: str) -> dict[Any, Any] | None:
    """Read one of the transfer parameters. Anything but a dict counts as absent."""
    value = sampling.extra_args.get(key) if isinstance(sampling.extra_args, dict) else None
    return value if isinstance(value, dict) else None
