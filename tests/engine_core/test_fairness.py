"""Owners and their groups share the slots, the blocks and the steps, and no answer changes for it."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.simulation import Simulation, right_answer, submission, unit


def of(owner, group, *pieces, **fields):
    return replace(submission(*pieces, **fields), owner=owner, group=group)


def work_until_answered(simulation, request_id):
    """In decoder tokens, with each step's fixed cost."""
    work = 0
    while request_id not in simulation.finished:
        batch = simulation.step(simulation.answer_asks)
        work += simulation.policy.step_budget / 32 + sum(len(chunk.tokens) for chunk in batch.chunks)
        work += sum(encode.entry.unit.rows * len(encode.stages) * 2 / 3 for encode in batch.encodes)
    return work


def test_another_owner_s_jobs_slow_a_short_request_by_a_bounded_factor():
    short = of(b"modest", 0, [7] * 10, max_tokens=20)
    (idle := Simulation(budget=256)).add("short", short)
    alone = work_until_answered(idle, "short")
    choices = [of(b"greedy", 0, [1, 2], max_tokens=900) for _ in range(64)]
    photos = [of(b"greedy", n, [n], *(unit(f"{n} {tile}", 64) for tile in range(13))) for n in range(64)]
    for job in (choices, photos):
        simulation = Simulation(blocks=4000, budget=256, seqs=64)
        for number, submit in enumerate(job):
            simulation.add(str(number), submit)
        for _ in range(5):
            simulation.step(simulation.answer_asks)
        simulation.add("short", short)
        assert work_until_answered(simulation, "short") < 4 * alone


def test_an_owner_that_holds_every_block_gives_some_up():
    simulation = Simulation(blocks=20, seqs=16)
    for number in range(8):
        simulation.add(str(number), of(b"greedy", number, [number] * 60, max_tokens=200))
    for _ in range(20):
        simulation.step()
    simulation.add("short", of(b"modest", 0, [9] * 40))
    work_until_answered(simulation, "short")
    assert list(simulation.finished) == ["short"]


requests = st.tuples(
    st.integers(0, 2), st.integers(0, 2), st.integers(1, 50), st.integers(0, 3), st.integers(1, 90)
)


@given(st.lists(requests, max_size=14), st.integers(1, 5), st.integers(11, 40), st.booleans(), st.booleans())
def test_every_request_ends_with_its_right_answer(shapes, seqs, blocks, ahead, with_store):
    simulation = Simulation(blocks, budget=32, seqs=seqs, ahead=ahead, store={} if with_store else None)
    expected = {}
    for number, (owner, group, length, picture, tokens) in enumerate(shapes):
        pieces = [[number % 3] * length, *[unit(str(picture))] * bool(picture), [1]]
        simulation.add(str(number), submit := of(bytes([owner]), group, *pieces, max_tokens=tokens))
        expected[str(number)] = right_answer(submit)
        for _ in range(length % 7):
            simulation.step(simulation.answer_asks)
    simulation.drain()
    assert simulation.tokens == expected


def test_a_background_prompt_waits_for_its_owner_s_question_but_for_no_other_owner():
    def work(owner, is_background):
        simulation = Simulation(blocks=400, budget=64)
        frames = of(b"watcher", 0, [1], *(unit(f"frame {n}", 64) for n in range(8)))
        simulation.add("frames", replace(frames, is_background=is_background))
        simulation.step(simulation.answer_asks)
        simulation.add("question", of(owner, 1, [7] * 300, max_tokens=1))
        spent = work_until_answered(simulation, "question")
        work_until_answered(simulation, "frames")
        return spent

    assert work(b"watcher", True) < 0.8 * work(b"watcher", False)
    assert work(b"other", True) == work(b"other", False)
