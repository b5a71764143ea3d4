"""Decide what each step runs, and take in its result. `admission.py` decides which requests may run."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from foveal_engine.scheduler.admission import Admission
from foveal_engine.scheduler.batch import Batch, Chunk, LogitsProcessor, Result, Sample
from foveal_engine.scheduler.cache.encoder import EncoderCache
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pixels import PixelExchange
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.cache.scores import ScoreCache
from foveal_engine.scheduler.fairness import StepShares
from foveal_engine.scheduler.prefill import Prefiller, pending_chunk
from foveal_engine.scheduler.prefix import Prefixes
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.speculation import Drafts, Speculation, decoding_chunk, with_room
from foveal_engine.scheduler.transfers import Fetch, Save, Transfer, Transfers, WriteRows
from foveal_shared.messages import (
    NO_TOKEN,
    DraftCounts,
    Failed,
    Handover,
    Pixels,
    RequestEvent,
    Stats,
    Submit,
    Token,
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_num_seqs: int
    step_budget: int  # in decoder tokens
    prefix_caching: bool
    # A span's rows attend both ways, so no chunk may end inside one. A prefix hit may: its rows were
    # computed with the whole span, and their blocks' keys cover the whole unit.
    whole_spans: bool = False
    whole_prompts: bool = False  # the same for a prompt of text, which takes no prefix hit
    has_store: bool = False
    budget_beside_streams: int | None = None  # the most that prefills add to a step in which others decode
    speculation: Speculation | None = None


class Scheduler:
    """`add`, `supply`, `settle`, `abort` and `fail` may be called at any time, also while a batch is out."""

    def __init__(self, policy: Policy, cache: KVCacheManager, entries: EncoderCache) -> None:
        self._policy = policy
        self._cache, self._states = cache, cache.states
        self._entries = entries
        self._scores = ScoreCache()
        self._prefixes = Prefixes(cache, self._scores, policy.prefix_caching)
        self._exchange = PixelExchange(entries)
        self._prefiller = Prefiller(entries, policy.whole_spans, policy.whole_prompts)
        self._transfers = Transfers(cache, entries, policy.has_store)
        self._admission = Admission(
            policy.max_num_seqs, cache, entries, self._prefixes, self._exchange, self._transfers
        )
        self._requests, self._running = self._admission.requests, self._admission.running
        self._in_batch: dict[str, Request] = {}
        self._drafts: dict[Request, Drafts] = {}  # of the batch that is out
        self._batches_out = 0
        self._events: list[RequestEvent] = []
        self._arrivals = count()
        self._shares = StepShares(policy.step_budget)
        self._steps = 0
        self._generated = 0

    def add(self, request_id: str, submit: Submit, processor: LogitsProcessor | None = None) -> None:
        if request_id in self._requests:
            self.fail(request_id, "the request id is already in use")
            return
        request = Request(request_id, submit, next(self._arrivals), processor)
        self._exchange.receive(request, submit.pixels)
        self._admission.add(request)
        if self._policy.has_store:
            self._transfers.look_up(request, self._prefixes.lacking(request))

    def set_end_tokens(self, tokens: Collection[int]) -> None:
        """Say which tokens end a chat's turns."""
        self._states.end_tokens = frozenset(tokens)

    def supply(self, request_id: str, pixels: Sequence[Pixels]) -> None:
        if (request := self._requests.get(request_id)) is None:
            return
        if unanswered := set(request.asked) - {sent.unit for sent in pixels}:
            self.fail(request_id, f"the pixels of {len(unanswered)} units were asked for and not sent")
        else:
            self._exchange.receive(request, pixels)
            self._admission.review()

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._admission.remove(request)
            self._in_batch.pop(request_id, None)

    def fail(self, request_id: str, message: str, field: str | None = None) -> None:
        self.abort(request_id)
        self._events.append(Failed(request_id, message, field))

    @property
    def has_work(self) -> bool:
        """Whether a step is out or due. None is due while the only requests wait for pixels or the store."""
        waiting = self._admission.waiting
        can_start = waiting and not self._transfers and not any(request.asked for request in waiting)
        return bool(self._batches_out or self._running or can_start)

    def take_events(self) -> list[RequestEvent]:
        events, self._events = self._events, []
        return events

    def take_transfers(self) -> list[Transfer | WriteRows]:
        return self._transfers.take()

    def settle(self, transfer: Transfer) -> None:
        """Take in a transfer's outcome."""
        if transfer.cancelled:
            return
        self._transfers.close(transfer)
        self._admission.review()
        request = transfer.request
        if isinstance(transfer, Fetch):
            self._exchange.receive_rows(request, transfer.rows)
            self._cache.publish(request, (block.number for block in transfer.blocks[: transfer.filled]))
            if transfer.has_state:
                self._states.end_fetch(request, transfer.position // BLOCK_TOKENS)
            self._admission.end_fetch(request)
        elif isinstance(transfer, Save):
            tokens = transfer.saved_tokens if request.hands_over_kv else None
            units = [u in transfer.has_units for u in request.units] if request.hands_over_units else None
            self._admission.end_save(request)
            self._cache.slide(request)
            self._states.end_save(request)
            self._emit(replace(transfer.token, handover=Handover(tokens, units)))

    def report(self, request_id: str) -> None:
        stats = Stats(
            request_id,
            running=len(self._running) + len(self._admission.in_transfer),
            waiting=len(self._admission.waiting),
            pinned_blocks=self._cache.pool.pinned,
            used_blocks=self._cache.pool.used,
            pinned_units=self._entries.pinned,
            held_pixels=self._exchange.held,
            encoder_cache_bytes=self._entries.bytes,
            generated_tokens=self._generated,
            preemptions=self._admission.preemptions,
            evicted_blocks=self._cache.pool.evicted,
            evicted_units=self._entries.evicted,
            asked_units=self._exchange.asked,
            pinned_states=self._states.pool.pinned,
            used_states=self._states.pool.used,
        )
        self._events.append(stats)

    def schedule(self) -> Batch:
        """Decide the next step. It is empty only when nothing can advance until a message arrives."""
        self._steps += 1
        self._admission.keep_running()
        self._events += self._admission.admit(self._steps)
        credit = self._credit()
        active = [request for request in self._running if credit.get(request.owner, 1) >= 1]
        self._drafts = with_room(self._plan_drafts(active), self._cache)
        batch = Batch(chunks=[decoding_chunk(r, self._drafts.get(r)) for r in active if r.decoding])
        if credit:
            for request in active:
                credit[request.owner] -= request.decoding
        self._add_prefills(batch, [request for request in active if not request.decoding], credit)
        self._in_batch = {request.id: request for request in active}
        return self._dispatch(batch)

    def schedule_ahead(self) -> Batch:
        """Decide the step after the batch that is out, if both only decode. Batches are completed in order.

        It is empty when there is anything else to decide: a prompt to prefill, a request to admit or to
        preempt, or drafts. A request that turns out to have ended wastes its row. That row writes to a block
        which no other request can read yet, and whichever gets the block next runs in a later step.
        """
        if not all(request.decoding and request.id in self._in_batch for request in self._running):
            return Batch()
        continuing = [request for request in self._running if request.tokens_to_draw > 1]
        if self._drafts or self._plan_drafts(continuing):
            return Batch()
        if self._admission.wants_to_admit(len(continuing), self._steps):
            return Batch()
        if not self._states.can_step_ahead(len(continuing)):
            return Batch()
        for request in continuing:
            pending = len(request.tokens)
            if pending % BLOCK_TOKENS == 0 and not self._cache.allocate(request, pending):
                return Batch()
        chunks = [pending_chunk(request) for request in continuing]
        self._steps += 1
        return self._dispatch(Batch(chunks=chunks))

    def complete(self, batch: Batch, result: Result) -> None:
        """Take in what the runner did. Requests that were aborted meanwhile are passed over."""
        self._batches_out -= bool(batch)
        for adapter, message in result.refused_adapters.items():
            for request in [r for r in self._requests.values() if r.adapter == adapter]:
                self.fail(request.id, message, "lora_request")
        for entry, message in result.failed_entries.items():
            self._entries.discard(entry)
            for request in [r for r in self._requests.values() if r.pinned.get(entry.unit) is entry]:
                self.fail(request.id, message)
        self._transfers.write_rows(batch)
        if encoded := {encode.entry for encode in batch.encodes}:
            for request in self._in_batch.values():
                if not encoded.isdisjoint(request.pinned.values()):
                    request.encoder_seconds += result.encoder_seconds
        for chunk in batch.chunks + batch.skipped:
            if chunk.request_id not in self._in_batch:
                continue
            request = self._in_batch[chunk.request_id]
            request.decoder_seconds += result.decoder_seconds
            work = min(len(chunk.tokens), request.most_work or len(chunk.tokens))  # a whole span exceeds it
            if request.id in result.out_of_memory and work > 1:
                request.most_work = work // 2
                self._states.undo(request)
            elif request.id in result.failed_requests:
                self.fail(request.id, result.failed_requests[request.id])
            elif request.id in result.stuck:
                self.fail(request.id, result.stuck[request.id], request.constraint_field)
            elif chunk.drafts:
                self._advance_over_drafts(request, chunk, result)
            else:
                if chunk.score:
                    self._scores.add(request, result.scores[request.id])
                if chunk.pool:
                    vector = result.vectors[request.id]
                    request.vector = vector if request.vector is None else request.vector + vector
                self._advance(request, chunk, result.samples.get(request.id))

    def _plan_drafts(self, requests: list[Request]) -> dict[Request, Drafts]:
        """Plan drafts if every request is decoding. A prefill uses up the step's budget by itself."""
        if self._policy.speculation and all(request.decoding for request in requests):
            return self._policy.speculation.plan(requests, self._policy.step_budget)
        return {}

    def _advance_over_drafts(self, request: Request, chunk: Chunk, result: Result) -> None:
        """Take in the accepted drafts and the token after them. Later steps overwrite the rejected ones."""
        accepted, steps = result.accepted.get(request.id, []), chunk.single_steps()
        predicted, drafted = self._drafts[request].are_predicted, result.drafted.get(request.id, chunk.drafts)
        if chunk.lacks_drafts:
            request.drafter.count_model_drafts(len(accepted), chunk.drafts)
        for step, sample in zip(steps, accepted, strict=False):
            self._advance(request, step, sample, DraftCounts(1, 0, predicted))
        rejected = DraftCounts(0, drafted - len(accepted), predicted)
        self._advance(request, steps[len(accepted)], result.samples[request.id], rejected)
        self._states.undo(request)

    def _dispatch(self, batch: Batch) -> Batch:
        if self._states:
            batch.chunks = [self._states.assign(self._requests[c.request_id], c) for c in batch.chunks]
        self._batches_out += bool(batch)
        return batch

    def _add_prefills(self, batch: Batch, requests: list[Request], credit: dict[bytes, float]) -> None:
        """Spend what the decoding requests leave of the step's budget.

        Steps alternate between oldest first and cheapest first. So a short question is not stuck behind a
        photo, and a photo is not starved by short questions. A background request is prefilled only while
        its owner has no other prompt to prefill.
        """
        waited_for = {request.owner for request in requests if not request.is_background}
        requests = [r for r in requests if not (r.is_background and r.owner in waited_for)]
        budget = max(self._policy.step_budget - len(batch.chunks), 1)
        if batch.chunks and self._policy.budget_beside_streams:
            budget = min(budget, self._policy.budget_beside_streams)
        if not self._steps % 2:
            requests.sort(key=self._prefiller.cost)
        if credit:
            requests.sort(key=lambda request: -credit[request.owner])
        for request in requests:
            allowed = max(int(credit[request.owner]), 0) if credit else budget
            if share := min(budget, allowed, request.most_work or budget):
                encodes, chunks = len(batch.encodes), len(batch.chunks)
                budget -= self._prefiller.advance(request, batch, share)
                if credit:
                    added = batch.encodes[encodes:], batch.chunks[chunks:]
                    credit[request.owner] -= self._prefiller.cost_of(*added)

    def _advance(
        self, request: Request, chunk: Chunk, sample: Sample | None, drafts: DraftCounts | None = None
    ) -> None:
        request.computed = chunk.end
        self._states.advance(request, chunk)
        if chunk.copies:
            self._cache.end_copies(request)
        if self._policy.prefix_caching:
            self._cache.publish(request, range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS))
        if request.pinned or request.inputs:
            self._drop_consumed(request)
        if chunk.end < len(request.tokens):
            self._cache.slide(request)
            return
        self._generated += request.draws
        token = request.take(sample or Sample(NO_TOKEN))
        token = replace(token, drafts=drafts) if drafts else token
        if chunk.end == request.prompt_length and (save := self._transfers.save_for(request, token)):
            self._admission.begin_save(save)
        else:
            self._cache.slide(request)
            self._emit(token)

    def _emit(self, token: Token) -> None:
        self._events.append(token)
        if token.finish_reason:
            self.abort(token.request_id)

    def _drop_consumed(self, request: Request) -> None:
        for unit in [unit for unit in request.pinned if request.has_consumed(unit)]:
            self._entries.unpin(request.pinned.pop(unit))
        request.inputs = {
            unit: held for unit, held in request.inputs.items() if not request.has_consumed(unit)
        }

    def _credit(self) -> dict[bytes, float]:
        """What each owner may spend in this step. It is empty while there is only one owner."""
        if len({request.owner for request in self._running}) < 2:
            self._shares.credit = {}
            return {}
        demands: defaultdict[bytes, float] = defaultdict(float)
        for request in self._running:
            demands[request.owner] += 1 if request.decoding else self._prefiller.cost(request)
        self._shares.begin_step(demands)
        return self._shares.credit
