"""Sliding layers hold one window's blocks, and the answers stay transformers' in every state of the cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from foveal_engine.scheduler.cache.groups import FullAttention, SlidingWindow, group_layers
from foveal_engine.scheduler.transfers import StoredBlock
from foveal_engine.store.copier import Copier
from foveal_shared.messages import Submit
from tests.support.checkpoints import CONTEXT, GEMMA, save_text_model
from tests.support.engines import GREEDY, assert_same, engine_for, run
from tests.support.oracle import Oracle
from tests.support.simulation import DECODE, PREFILL, Simulation, right_answer, submission

WINDOW = GEMMA["sliding_window"]
PROMPT = [50 + 7 * n % 200 for n in range(4 * WINDOW + 5)]
BLOCK_MB = 2 * 16 * 4 * 16 * 4 / 2**20  # its two full layers are one group, and the sliding ones four more
on_each_path = pytest.mark.parametrize("impl", ["auto", "transformers"])


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("gemma"), **GEMMA)


@pytest.fixture(scope="module")
def answer_to(gemma):
    oracle = Oracle(gemma)
    return lambda prompt, tokens=12: oracle.generate({"input_ids": torch.tensor([prompt])}, tokens, True)


def cached_tokens(engine, *answers):
    """Ask all at once. The answers must be these."""
    submits = [Submit(tokens=a.prompt, sampling=replace(GREEDY, max_tokens=len(a.tokens))) for a in answers]
    results = run(engine, *submits)
    for events, answer in zip(results, answers, strict=True):
        assert_same(events, answer)
    return [events[0].cached_tokens for events in results]


def stats(engine):
    engine.scheduler.report("")
    return engine.scheduler.take_events()[-1]


@on_each_path
def test_a_prompt_of_four_windows_cold_and_after_each_kind_of_hit(gemma, answer_to, impl):
    engine, first = engine_for(gemma, model_impl=impl), answer_to(PROMPT, 2 * WINDOW)
    assert ("9 native layers" in engine.runner.model.path) == (impl == "auto")
    assert cached_tokens(engine, first) == [0]
    branch, follow_up = answer_to([*PROMPT[:70], 9]), answer_to([*PROMPT, *first.tokens, 9, 9])
    assert cached_tokens(engine, first, branch, follow_up) == [128, 64, 192]


def test_a_hit_needs_its_window_and_no_earlier_sliding_block(gemma, answer_to):
    engine = engine_for(gemma, kv_cache_mb=30 * BLOCK_MB)
    cached_tokens(engine, answer_to(PROMPT))
    assert stats(engine).evicted_blocks
    assert cached_tokens(engine, answer_to(PROMPT)) == [128]
    assert cached_tokens(engine, answer_to([*PROMPT[:40], 9])) == [0]


def test_requests_that_preempt_each_other_give_the_same_answers(gemma, answer_to):
    engine = engine_for(gemma, kv_cache_mb=40 * BLOCK_MB)
    cached_tokens(engine, *(answer_to([first, *PROMPT[:20]], 4 * WINDOW) for first in (60, 61, 62)))
    assert (stats(engine).preemptions > 0, stats(engine).pinned_blocks) == (True, 0)


def test_each_sliding_group_holds_one_window_and_the_block_at_hand(gemma):
    engine, held = engine_for(gemma), set()
    engine.scheduler.add("", Submit(tokens=PROMPT, sampling=replace(GREEDY, max_tokens=50)))
    while batch := engine.scheduler.schedule():
        (chunk,) = batch.chunks
        if chunk.start >= len(PROMPT):
            held.add((stats(engine).pinned_blocks - -(-chunk.end // 16)) / 4)
        engine.scheduler.complete(batch, engine.runner.run(batch))
    assert held == {WINDOW / 16 + 1}


def test_the_whole_context_is_served_from_a_cache_that_holds_a_quarter_of_it(gemma, answer_to):
    blocks = CONTEXT // 16 + 4 * 5
    assert engine_for(gemma, kv_cache_mb=(blocks - 1) * BLOCK_MB).ready.max_model_len == CONTEXT - 16
    engine = engine_for(gemma, kv_cache_mb=blocks * BLOCK_MB)
    assert engine.ready.max_model_len == CONTEXT
    cached_tokens(engine, answer_to((PROMPT * 40)[: CONTEXT - 12]))


def test_a_stored_block_has_its_layers_in_the_model_s_order(gemma):
    engine, model = engine_for(gemma), Oracle(gemma).model
    with torch.no_grad():
        theirs = model(torch.tensor([PROMPT[:16]])).cache
    expected = torch.stack([torch.cat([kv.keys[0], kv.values[0]]).transpose(0, 1) for kv in theirs.layers])
    engine.scheduler.add("", Submit(tokens=PROMPT[:16], sampling=GREEDY))
    engine.runner.run(batch := engine.scheduler.schedule())
    copier = Copier(engine.runner.model, engine.runner.cache)
    bodies = copier.blocks(batch.chunks[0].tables, [StoredBlock(0), StoredBlock(0, whole=False)])
    for body, layers in zip(bodies, (expected, expected[[3, 7]]), strict=True):
        stored = torch.frombuffer(body, dtype=torch.float32).view(layers.shape)
        torch.testing.assert_close(stored, layers, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("windows", [(40,), (40, 40, None)])
@pytest.mark.parametrize("every_block_whole", [False, True])
def test_another_engine_takes_a_long_prompt_over_from_the_store(monkeypatch, windows, every_block_whole):
    """A store in which every block is whole also serves a prompt that ends anywhere else."""
    for length in range(160, 177):
        writer, reader = (Simulation(windows=windows, budget=7, store=store) for store in [{}] * 2)
        with monkeypatch.context() as patch:
            if every_block_whole:
                patch.setattr(SlidingWindow, "first_block", FullAttention.first_block)
                patch.setattr(SlidingWindow, "most_blocks", FullAttention.most_blocks)
            writer.add("", submission([1] * length, max_tokens=1, extra=PREFILL))
            writer.drain()
        assert writer.finished[""].handover.tokens == length // 16 * 16
        for name, tokens in (("branch", 100), ("same", length)):
            reader.add(name, submit := submission([1] * tokens, extra=DECODE))
            reader.drain()
            assert reader.tokens[name] == right_answer(submit)
        assert reader.finished["same"].cached_tokens == (length - 1) // 16 * 16
        assert reader.finished["branch"].cached_tokens == 96 * every_block_whole


@given(st.lists(st.sampled_from([None, 64, 64, 64]), min_size=1, max_size=70))
def test_every_layer_is_in_one_group_of_its_kind_and_little_room_is_spare(windows):
    groups = group_layers(windows)
    assert sorted(layer for group in groups for layer in group.layers) == list(range(len(windows)))
    assert all(bool(windows[layer]) == group.slides for group in groups for layer in group.layers)
    assert max(len(group.layers) for group in groups) == len(groups[0].layers)
    assert len(groups) * len(groups[0].layers) <= len(windows) + windows.count(64) / 4


@pytest.mark.parametrize(("layers", "groups"), [(18, 6), (26, 7), (34, 7), (48, 6), (62, 7)])
def test_the_published_sizes_of_gemma_3_take_few_groups(layers, groups):
    assert len(group_layers([1024 if (layer + 1) % 6 else None for layer in range(layers)])) == groups
