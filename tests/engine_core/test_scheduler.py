from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from foveal_engine.scheduler.cache.groups import group_layers
from foveal_engine.scheduler.speculation import Speculation
from tests.support.simulation import (
    DECODE,
    ENCODE_ONLY,
    END_OF_TURN,
    LONGEST_SPAN,
    PREFILL,
    Simulation,
    attending,
    pixels_of,
    right_answer,
    submission,
    unit,
)

A, B, C = unit("a"), unit("b"), unit("c")

pieces = st.sampled_from(
    [
        [1],
        [END_OF_TURN],
        [2] * 15,
        [3] * 16,
        [4] * 33,
        A,
        B,
        C,
        unit("d", 1),
        unit("e", 7),
        unit("f", LONGEST_SPAN),
    ]
)
submissions = st.builds(
    lambda pieces, **options: submission(*pieces, **options),
    st.lists(pieces, min_size=1, max_size=5),
    max_tokens=st.sampled_from([1, 2, 20, 40]),
    with_pixels=st.booleans(),
    tenant=st.sampled_from([b"", b"", b"other"]),
    split_units=st.booleans(),
    stops=st.sampled_from([(), (), tuple(range(100))]),
    extra=st.sampled_from([None, None, None, PREFILL, PREFILL, DECODE, ENCODE_ONLY]),
)
events = st.tuples(
    st.sampled_from(
        [
            "add",
            "add",
            "step",
            "step",
            "answer",
            "abort",
            "abort in step",
            "transfer",
            "transfer in step",
            "lose",
            "short of memory",
        ]
    ),
    st.integers(0, 11),
)
machines = st.fixed_dictionaries(
    {
        "cache_rows": st.sampled_from([0, 20, 45, 1000]),
        "budget": st.sampled_from([1, 5, 16, 64, 1000]),
        "seqs": st.sampled_from([1, 2, 8]),
        "stages": st.sampled_from([1, 3]),
        "row_cost": st.sampled_from([0.01, 2.0]),
        "prefix": st.booleans(),
        "ahead": st.booleans(),
        "windows": st.sampled_from([(None,), (None,), (17,), (None, 2), (40, 40, None)]),
        "state_slots": st.sampled_from([0, 0, 0, 4, 5, 7, 30]),
        "interval": st.sampled_from([2, 1000]),
        "whole_spans": st.sampled_from([False, False, True]),
        "speculation": st.sampled_from([None, Speculation(3, 0.2), Speculation(20, 0.001)]),
    }
)


@settings(max_examples=900)
@given(
    st.lists(submissions, min_size=1, max_size=12)
    | st.lists(submissions.map(attending), min_size=1, max_size=12),
    st.lists(events, max_size=40),
    machines,
    st.integers(0, 8) | st.just(100),
    st.sampled_from(["no store", "empty", "filled"]),
)
def test_under_any_pressure_every_request_gets_its_right_answer_and_nothing_stays_held(
    submits, events, machine, spare_blocks, stored
):
    context = max(len(submit.tokens) + submit.sampling.max_tokens for submit in submits)
    chunk = machine["budget"] + LONGEST_SPAN * machine["whole_spans"]
    needed = sum(group.most_blocks(context, chunk) for group in group_layers(machine["windows"]))
    store = None if stored == "no store" else {}
    if stored == "filled":
        model = {name: machine[name] for name in ("stages", "windows", "state_slots")}
        other = Simulation(budget=30, store=store, **model)
        for index, submit in enumerate(submits):
            sampling = replace(submit.sampling, max_tokens=1, extra_args=PREFILL)
            other.add(str(index), replace(submit, sampling=sampling, pixels=()))
        other.drain()
    simulation = Simulation(blocks=needed + spare_blocks, store=store, **machine)
    answers = {str(index): right_answer(submit) for index, submit in enumerate(submits)}
    queue, aborted = list(enumerate(submits)), set()

    def add():
        index, submit = queue.pop(0)
        nearly_right = tuple(token + (token % 7 == 0) for token in answers[str(index)] if token >= 0)
        submit = replace(submit, prediction=nearly_right)
        # Fresh pixel objects: those of the example would outlive the request and count as held.
        simulation.add(str(index), replace(submit, pixels=tuple(pixels_of(p.unit) for p in submit.pixels)))

    def abort(index):
        if index < len(submits) - len(queue):
            aborted.add(str(index))
            simulation.scheduler.abort(str(index))

    for event, number in events:
        if event == "add" and queue:
            add()
        elif event == "step":
            for _ in range(number):
                simulation.step()
        elif event == "answer":
            simulation.answer_asks()
        elif event == "abort":
            abort(number)
        elif event == "abort in step":
            simulation.step(meanwhile=partial(abort, number))
        elif event == "transfer":
            simulation.run_a_transfer(number)
        elif event == "transfer in step":
            for _ in range(number):
                simulation.step(meanwhile=partial(simulation.run_a_transfer, number))
        elif event == "short of memory":
            simulation.short_of_memory = True
            simulation.step()
        elif event == "lose" and store:
            for key in list(store)[number::12]:
                del store[key]
    while queue:
        add()
    simulation.drain()

    assert not simulation.failed
    for request_id, answer in answers.items():
        got = simulation.tokens[request_id]
        assert got == (answer[: len(got)] if request_id in aborted else answer)


def test_a_request_that_only_encodes_takes_no_block_and_lets_go_of_each_unit():
    simulation = Simulation(blocks=0, cache_rows=0, budget=20, store=(store := {}))
    simulation.add("a", submission([1], A, B, C, [2], extra=ENCODE_ONLY, with_pixels=True))
    while simulation.step() or simulation.run_a_transfer():
        assert simulation.entries.bytes <= 2 * A.rows
    assert (store.keys(), simulation.finished["a"].encoded_tokens) == ({A, B, C}, 60)


def test_a_request_that_is_back_from_the_store_ends_the_steps_that_run_ahead():
    simulation, split = Simulation(ahead=True, store={}), submission([2] * 16, extra=PREFILL)
    simulation.add("long", submission([1], max_tokens=40))
    simulation.add("split", split)
    for _ in range(4):
        simulation.step()
    assert (simulation.steps_ahead > 0, simulation.tokens["split"]) == (True, [])
    simulation.run_a_transfer()
    for _ in range(5):
        simulation.step()
    assert simulation.tokens["split"] == right_answer(split)


def test_no_step_is_due_while_the_only_requests_wait_for_the_store():
    simulation = Simulation(seqs=1, store={A: (A.key, 3)})
    for name in "ab":
        simulation.add(name, submission(A))
    for _ in range(3):  # two looks, and the first one's fetch
        assert (bool(simulation.step()), simulation.scheduler.has_work) == (False, False)
        simulation.run_a_transfer()
    assert (simulation.drain().asked_units, simulation.encodings) == (0, {})


def test_the_engine_asks_once_for_all_the_absent_units_and_only_for_those():
    simulation = Simulation()
    simulation.add("first", submission([1], B, with_pixels=True))
    simulation.drain()
    simulation.add("second", submission([2], A, B, C, A))
    simulation.drain()
    assert [ask.units for ask in simulation.asks] == [[A, C]]
    assert simulation.finished["second"].encoded_tokens == A.rows + C.rows


def test_a_request_that_waits_for_pixels_holds_no_batch_slot():
    simulation = Simulation(seqs=1)
    simulation.add("photo", submission(A))
    simulation.add("text", submission([1, 2], max_tokens=1))
    simulation.step()
    assert list(simulation.finished) == ["text"]


def test_media_inside_a_prefix_hit_needs_neither_pixels_nor_the_encoder():
    simulation = Simulation(cache_rows=0)
    simulation.add("first", submission(A, [1] * 20, with_pixels=True))
    simulation.drain()
    simulation.add("second", submission(A, [1] * 12, [2] * 8))
    simulation.drain()
    assert not simulation.asks
    assert (simulation.finished["second"].cached_tokens, simulation.finished["second"].encoded_tokens) == (
        32,
        0,
    )


def test_a_unit_that_two_requests_lack_is_asked_for_and_encoded_once():
    simulation = Simulation()
    simulation.add("first", submission([1], A))
    simulation.add("second", submission([2], A))
    simulation.drain()
    assert len(simulation.asks) == simulation.encodings[A] == 1


def test_when_the_supplier_of_a_shared_unit_aborts_the_others_ask_for_themselves():
    simulation = Simulation()
    simulation.add("first", submission([1], A))
    simulation.add("second", submission([2], A))
    simulation.step()
    simulation.scheduler.abort("first")
    simulation.drain()
    assert [ask.request_id for ask in simulation.asks] == ["first", "second"]
    assert "second" in simulation.finished


def test_a_unit_evicted_after_admission_is_asked_for_and_no_work_is_repeated():
    simulation = Simulation(cache_rows=20, prefix=False)
    simulation.add("first", submission(B, with_pixels=True))
    simulation.drain()
    simulation.add("second", submit := submission(A, B))
    simulation.drain()
    assert [ask.units for ask in simulation.asks] == [[A], [B]]
    assert simulation.encodings[A] == 1
    assert simulation.tokens["second"] == right_answer(submit)


@pytest.mark.parametrize("windows", [(None,), (None, 8, 8)], ids=str)
def test_a_new_question_computes_none_of_a_picture_s_last_rows_again(windows):
    simulation = Simulation(cache_rows=0, windows=windows)
    simulation.add("first", submission([5], A, [1] * 20, with_pixels=True))
    simulation.drain()
    others = {
        "new question": submission([5], A, [2] * 3),
        "ends with it": submission([5], A),
        "other picture": submission([5], unit("a", 19), [1] * 20),
        "other tenant": submission([5], A, [2] * 3, tenant=b"other"),
    }
    for name, submit in others.items():
        simulation.add(name, submit)
        simulation.drain()
        assert simulation.tokens[name] == right_answer(submit)
    assert [simulation.finished[name].cached_tokens for name in others] == [21, 16, 0, 0]
    assert "new question" not in {ask.request_id for ask in simulation.asks}


def test_a_request_that_fills_the_cache_borrows_no_block():
    simulation = Simulation(blocks=3)
    for name, submit in {"first": submission(A, [1] * 13), "second": submission(A, [2] * 20)}.items():
        simulation.add(name, submit)
        simulation.drain()
    assert (simulation.tokens["second"], simulation.finished["second"].cached_tokens) == (
        right_answer(submit),
        16,
    )


def test_identical_prompts_in_flight_are_prefilled_once():
    simulation = Simulation(budget=1000)
    for choice in "abc":
        simulation.add(choice, submission([1] * 100))
    simulation.drain()
    assert [simulation.finished[choice].cached_tokens for choice in "abc"] == [0, 96, 96]


def test_a_running_stream_gets_a_token_in_every_step_while_a_photo_is_taken_in():
    simulation = Simulation(budget=16, stages=12, row_cost=8.0)
    simulation.add("stream", submission([1], max_tokens=200))
    simulation.step()
    simulation.add("photo", submission(A, B, with_pixels=True, max_tokens=1))
    steps = 0
    while "photo" not in simulation.finished:
        assert sum(len(encode.stages) for encode in simulation.step().encodes) <= 1
        steps += 1
    assert len(simulation.tokens["stream"]) == 1 + steps


def test_a_prefill_takes_smaller_steps_only_while_a_stream_runs():
    simulation = Simulation(budget=64, beside_streams=8)
    simulation.add("stream", submission([1] * 60, max_tokens=3))
    assert [len(chunk.tokens) for chunk in simulation.step().chunks] == [60]
    simulation.add("prompt", submission([2] * 200))
    steps = [[len(chunk.tokens) for chunk in simulation.step().chunks] for _ in range(3)]
    assert steps == [[1, 8], [1, 8], [64]]


def test_a_short_question_does_not_wait_for_an_earlier_photo():
    simulation = Simulation(budget=16, row_cost=8.0)
    simulation.add("photo", submission(A, B, C, with_pixels=True))
    simulation.add("question", submission([1] * 5, max_tokens=1))
    simulation.step()
    simulation.step()
    assert list(simulation.finished) == ["question"]


def test_a_request_that_cannot_get_blocks_does_not_keep_a_paused_one_from_freeing_them():
    simulation = Simulation(blocks=12, seqs=1, prefix=False)
    for name in (1, 2):
        simulation.add(str(name), replace(submission([name] * 10, max_tokens=180), group=name))
    while not simulation.stats().preemptions:
        simulation.step()
    simulation.add("other", replace(submission([3], max_tokens=5), owner=b"other"))
    simulation.drain()
    assert len(simulation.finished) == 3


def test_when_blocks_run_out_the_youngest_request_gives_way():
    simulation = Simulation(blocks=4)
    simulation.add("old", submission([1] * 10, max_tokens=50))
    simulation.add("young", submission([2] * 10, max_tokens=30))
    assert simulation.drain().preemptions >= 1
    assert list(simulation.finished) == ["old", "young"]


@pytest.mark.parametrize("budget", [8, 1000])
def test_a_unit_that_cannot_be_encoded_fails_its_request_alone_and_is_not_cached(budget):
    simulation = Simulation(budget=budget)
    simulation.broken_units.add(A)
    simulation.add("bad", submission([1], A, with_pixels=True))
    simulation.add("good", submit := submission([1], B))
    simulation.drain()
    assert simulation.failed == {"bad": "broken"}
    assert simulation.tokens["good"] == right_answer(submit)
    assert A not in simulation.entries


def test_an_answer_that_leaves_out_a_unit_fails_the_request_rather_than_hang_it():
    simulation = Simulation()
    simulation.add("photo", submission(A, B))
    simulation.step()
    simulation.scheduler.supply("photo", [pixels_of(A)])
    simulation.drain()
    assert "asked for and not sent" in simulation.failed["photo"]


def test_the_least_recently_used_unit_is_evicted_first():
    simulation = Simulation(cache_rows=40, prefix=False)
    for index, piece in enumerate([A, B, A, C]):
        simulation.add(str(index), submission(piece))
        simulation.drain()
    assert [piece in simulation.entries for piece in (A, B, C)] == [True, False, True]


def test_every_decode_step_but_the_first_is_scheduled_ahead_and_none_past_the_last_token():
    simulation = Simulation(ahead=True)
    simulation.add("stream", submit := submission([1] * 5, max_tokens=40))
    simulation.drain()
    assert simulation.tokens["stream"] == right_answer(submit)
    assert simulation.steps_ahead == 38


def test_a_newcomer_waits_for_one_step_that_was_scheduled_ahead_and_no_more():
    simulation = Simulation(ahead=True)
    simulation.add("stream", submission([1], max_tokens=200))
    for _ in range(5):
        simulation.step()
    simulation.add("question", submission([2] * 5, max_tokens=1))
    simulation.step()
    simulation.step()
    assert list(simulation.finished) == ["question"]


def test_a_queue_behind_full_batch_slots_does_not_stop_the_scheduling_ahead():
    simulation = Simulation(ahead=True, seqs=1)
    for name in "ab":
        simulation.add(name, submission([1], max_tokens=20))
    simulation.drain()
    assert simulation.steps_ahead == 2 * 18


def test_the_row_after_a_stop_token_spoils_no_cached_prefix():
    prompt = [1] * 13
    answer = right_answer(submission(prompt, max_tokens=4))
    simulation = Simulation(ahead=True)
    simulation.add("stops", submission(prompt, max_tokens=20, stops=(answer[-1],)))
    simulation.drain()
    simulation.add("goes on", submit := submission(prompt, answer, [2] * 3))
    simulation.drain()
    assert simulation.tokens["stops"] == answer
    assert simulation.finished["goes on"].cached_tokens == 16
    assert simulation.tokens["goes on"] == right_answer(submit)
