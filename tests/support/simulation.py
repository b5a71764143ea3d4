"""A scheduler with a model made of hashes in place of a runner.

Each KV slot holds a hash of all the content up to its position, which also gives the next token. It names
its group and the slot before it, and every slot that is read must link up. A wrong block, row, stage or
reuse therefore fails a step or changes the answer. A recurrent state is a second such hash, which only its
slot carries from step to step.
"""

from collections import Counter, defaultdict
from itertools import pairwise, takewhile

from msgspec.structs import replace

from foveal_engine.scheduler.batch import NO_STATE, Result, Sample
from foveal_engine.scheduler.cache.encoder import EncoderCache, Rows, Work
from foveal_engine.scheduler.cache.groups import group_layers
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, NO_BLOCK
from foveal_engine.scheduler.cache.states import StateCache
from foveal_engine.scheduler.scheduler import Policy, Scheduler
from foveal_engine.scheduler.transfers import Fetch, Lookup, Save, WriteRows
from foveal_engine.worker.verifying import record
from foveal_shared.messages import NO_TOKEN, Failed, Missing, Pixels, Span, Submit, Token, Unit
from foveal_shared.sampling import SamplingParams

LONGEST_SPAN = 48
END_OF_TURN = 1001
ENCODE_ONLY = {"ec_transfer_params": {"encode_only": True}}
PREFILL, DECODE = ({"kv_transfer_params": {f"do_remote_{role}": True}} for role in ("decode", "prefill"))


def unit(name, rows=20):
    return Unit(name.encode(), rows)


def pixels_of(unit):
    return Pixels(unit, (1,), (0.0,), (1.0,), memoryview(unit.key))


def submission(*pieces, max_tokens=3, with_pixels=False, tenant=b"", split_units=False, stops=(), extra=None):
    """Each piece is a list of tokens or a unit. A split unit has a text token in the middle of its rows."""
    tokens, units, spans = [], [], []
    for piece in pieces:
        if not isinstance(piece, Unit):
            tokens += piece
            continue
        half = piece.rows // 2 if split_units else 0
        if half:
            spans.append(Span(len(tokens), half, len(units)))
            tokens += [0] * half + [9]
        spans.append(Span(len(tokens), piece.rows - half, len(units), half))
        tokens += [0] * (piece.rows - half)
        units.append(piece)
    return Submit(
        tokens=tokens,
        sampling=SamplingParams(max_tokens=max_tokens, seed=0, stop_token_ids=stops, extra_args=extra),
        tenant=tenant,
        units=tuple(units),
        spans=tuple(spans),
        item_ends=tuple({span.unit: span.end for span in spans}.values()),
        pixels=tuple(map(pixels_of, units)) if with_pixels else (),
    )


def attending(submit):
    """As a model with cross-attention gets it: its first unit alone, and no span."""
    return replace(submit, units=submit.units[:1], spans=(), pixels=submit.pixels[:1])


def right_answer(submit):
    content = list(submit.tokens)
    context = submit.units[0].key if submit.units and not submit.spans else None
    if submit.sampling.extra_args == ENCODE_ONLY and not context:
        return [NO_TOKEN]
    for span in submit.spans:
        key = submit.units[span.unit].key
        content[span.start : span.end] = [(key, span.row + row) for row in range(span.length)]
    slots, answer = [], []
    while len(answer) < submit.sampling.max_tokens:
        for value in content[len(slots) :]:
            slots.append(hash((slots[-1] if slots else submit.tenant, value, context)))
        answer.append(slots[-1] % 1000)
        content.append(answer[-1])
        if answer[-1] in submit.sampling.stop_token_ids:
            break
    return answer


class Simulation:
    def __init__(
        self,
        blocks=100,
        cache_rows=1000,
        budget=64,
        seqs=8,
        stages=3,
        row_cost=2.0,
        beside_streams=None,
        prefix=True,
        ahead=False,
        store=None,
        windows=(None,),
        whole_spans=False,
        state_slots=0,
        interval=1000,
        speculation=None,
    ):
        """`store` is a dict, and `windows` has one for each layer."""
        self.store, self.transfers = store, []
        self.policy = Policy(
            max_num_seqs=seqs,
            step_budget=budget,
            budget_beside_streams=beside_streams,
            prefix_caching=prefix,
            whole_spans=whole_spans,
            has_store=store is not None,
            speculation=speculation,
        )
        self.stages = stages
        self.entries = EncoderCache(cache_rows, 1, lambda rows: Work(stages, rows * row_cost))
        self.groups = group_layers(windows)
        states = StateCache(state_slots, interval, prefix)
        self.scheduler = Scheduler(
            self.policy,
            KVCacheManager(self.groups, blocks, budget + LONGEST_SPAN * whole_spans, states),
            self.entries,
        )
        self.scheduler.set_end_tokens([END_OF_TURN])
        self.states = [None] * state_slots
        self.short_of_memory = False  # the next step's longer chunks then fail, after writing their slots
        self.tenants = {}
        self.slots = {}
        self.tokens = defaultdict(list)
        self.finished = {}
        self.failed = {}
        self.asks = []
        self.unanswered = []
        self.encodings = Counter()
        self.broken_units = set()
        self.steps_ahead = 0
        self._schedules_ahead = ahead
        self._launched = None  # a batch that was scheduled ahead, and the result of the step before it

    def add(self, request_id, submit):
        self.tenants[request_id] = submit.tenant
        self.scheduler.add(request_id, submit)

    def answer_asks(self):
        for ask in self.unanswered:
            self.scheduler.supply(ask.request_id, [pixels_of(unit) for unit in ask.units])
        self.unanswered = []

    def run_a_transfer(self, place=0):
        self.transfers += self.scheduler.take_transfers()
        if not self.transfers:
            return False
        transfer, store = self.transfers.pop(place % len(self.transfers)), self.store
        if isinstance(transfer, WriteRows):
            store[transfer.unit] = transfer.value
            return True
        request = transfer.request

        def key(block):
            return request.block_key(block.number), block.whole

        def state_key(place):
            return request.block_key(place - 1), "state"

        if isinstance(transfer, Lookup):
            transfer.has_snapshots = {place for place in transfer.snapshots if state_key(place) in store}
            transfer.has_blocks = {block for block in transfer.blocks if key(block) in store}
            transfer.has_units = store.keys() & set(request.units)
        elif isinstance(transfer, Fetch) and not transfer.cancelled:
            for block in takewhile(lambda block: key(block) in store, transfer.blocks):
                for group, table in enumerate(request.tables):
                    if table[block.number] != NO_BLOCK:
                        self.slots |= zip(
                            _slots_of(table[block.number]), store[key(block)][group], strict=True
                        )
                transfer.filled += 1
            if transfer.slot is not None and transfer.filled == len(transfer.blocks):
                self.states[transfer.slot] = store.get(state_key(transfer.blocks[-1].number + 1))
                transfer.has_state = self.states[transfer.slot] is not None
            transfer.rows = [Rows(unit, store[unit]) for unit in transfer.units if unit in store]
            transfer.lost = [unit for unit in transfer.units if unit not in store]
        elif isinstance(transfer, Save) and not transfer.cancelled:
            for block in transfer.blocks:
                store[key(block)] = {
                    group: [self.slots[slot] for slot in _slots_of(table[block.number])]
                    for group, table in enumerate(request.tables)
                    if block.whole or not self.groups[group].slides
                }
            for place, slot in (transfer.snapshots or {}).items():
                store[state_key(place)] = self.states[slot]
            transfer.saved, transfer.has_snapshots = len(transfer.blocks), set(transfer.snapshots or ())
        self.scheduler.settle(transfer)
        return True

    def step(self, meanwhile=lambda: None):
        batch, before = self._launched or (self.scheduler.schedule(), None)
        ahead = self._schedules_ahead and batch and self.scheduler.schedule_ahead()
        assert len(batch.chunks) <= self.policy.max_num_seqs
        assert self.policy.whole_spans or sum(len(chunk.tokens) for chunk in batch.chunks) <= max(
            self.policy.step_budget, len(batch.chunks)
        )
        meanwhile()
        result = self._run(batch.after(before) if before else batch)
        self._launched = (ahead, result) if ahead else None
        self.steps_ahead += bool(ahead)
        self.scheduler.complete(batch, result)
        for event in self.scheduler.take_events():
            if isinstance(event, Token):
                self.tokens[event.request_id].append(event.token)
                if event.finish_reason:
                    self.finished[event.request_id] = event
            elif isinstance(event, Missing):
                self.asks.append(event)
                self.unanswered.append(event)
            elif isinstance(event, Failed):
                self.failed[event.request_id] = event.message
        return batch

    def drain(self):
        """Run until idle, as the engine's loop would: it sleeps on an empty batch. Then audit."""
        for _ in range(100_000):
            if not (self.step() or self.unanswered or self.run_a_transfer()):
                break
            self.answer_asks()
        stats = self.stats()
        assert stats.running == stats.waiting == 0
        assert not self.scheduler.has_work
        assert stats.pinned_blocks == stats.pinned_states == stats.pinned_units == stats.held_pixels == 0
        assert stats.encoder_cache_bytes <= self.entries.capacity
        return stats

    def stats(self):
        self.scheduler.report("")
        return self.scheduler.take_events()[-1]

    def _run(self, batch):
        result = Result()
        for encode in batch.encodes:
            entry = encode.entry
            for stage in encode.stages:
                if stage == 0:
                    self.encodings[entry.unit] += 1
                    entry.value = (bytes(entry.value.data), 0)
                assert entry.value[1] == stage
                entry.value = (entry.value[0], stage + 1)
            if entry.unit in self.broken_units:
                result.failed_entries[entry] = "broken"
        written = set()
        targets = [slot for chunk in batch.chunks for _, slot in chunk.saves]
        assert len(set(targets) - {chunk.state for chunk in batch.chunks}) == len(targets)
        is_short, self.short_of_memory = self.short_of_memory, False
        for chunk in batch.chunks:
            if any(entry in result.failed_entries for entry in chunk.entries):
                continue
            for source, target in chunk.copies:
                self.slots |= zip(_slots_of(target), map(self.slots.get, _slots_of(source)), strict=True)
            content = list(chunk.tokens)
            context, stages = chunk.context.value if chunk.context else (None, self.stages)
            assert stages == self.stages
            for feed in chunk.feeds:
                key, stages = feed.entry.value
                assert stages == self.stages
                content[feed.offset : feed.offset + feed.length] = [
                    (key, feed.row + n) for n in range(feed.length)
                ]
            (last,) = {
                self._attend(chunk, group, content, context, written) for group in range(len(self.groups))
            }
            if self.states:
                last = self._recur(chunk, content, context)
            if is_short and len(chunk.tokens) > 1 and not self.policy.whole_spans:
                result.failed_requests[chunk.request_id] = "out of memory"
                result.out_of_memory.add(chunk.request_id)
                for _, slot in chunk.saves:
                    self.states[slot] = "spoiled"
            elif chunk.drafts:
                self._check_drafts(chunk, result)
            elif chunk.draw:
                result.samples[chunk.request_id] = Sample(last % 1000)
        return result

    def _check_drafts(self, chunk, result):
        table = chunk.tables[0]
        hashes = [self.states[slot] for _, slot in chunk.saves] or [
            self.slots[table[p // BLOCK_TOKENS], p % BLOCK_TOKENS][2] for p in range(chunk.start, chunk.end)
        ]
        for kept, value in enumerate(hashes):
            if not record(chunk, Sample(value % 1000), result, kept):
                break

    def _recur(self, chunk, content, context):
        """Carry the chunk's state through its tokens, and give the last one."""
        state = self.tenants[chunk.request_id] if chunk.state == NO_STATE else self.states[chunk.state]
        counts, saves = [count for count, _ in chunk.saves], dict(chunk.saves)
        assert (counts, counts[-1]) == (sorted(saves), len(content))
        for count, value in enumerate(content, 1):
            state = hash((state, value, context))
            if count in saves:
                self.states[saves[count]] = state
        return state

    def _attend(self, chunk, group, content, context, written):
        """Write the chunk's slots in one group, check those that it sees, and give the last hash."""
        first = max(chunk.start + 1 - getattr(self.groups[group], "window", 10**9), 0)
        where = {
            p: (chunk.tables[group][p // BLOCK_TOKENS], p % BLOCK_TOKENS) for p in range(first, chunk.end)
        }
        assert written.isdisjoint(where.values())
        assert min(where.values())[0] != NO_BLOCK
        for position, value in enumerate(content, chunk.start):
            before = self.slots[where[position - 1]][2] if position else self.tenants[chunk.request_id]
            self.slots[where[position]] = group, before, hash((before, value, context))
            written.add(where[position])
        seen = [self.slots[slot] for slot in where.values()]
        assert all((a[0], a[2]) == (group, b[1]) for a, b in pairwise(seen))
        return seen[-1][2]


def _slots_of(block):
    return [(block, place) for place in range(BLOCK_TOKENS)]
