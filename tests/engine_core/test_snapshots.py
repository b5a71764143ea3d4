"""Where snapshots of a recurrent state are taken, and who gets the slots, with the simulated model."""

import pytest
from msgspec.structs import replace

from foveal_engine.scheduler.snapshots import MOST_BRANCHES
from tests.support.simulation import DECODE, END_OF_TURN, PREFILL, Simulation, right_answer, submission, unit

A, B, C = (unit(name, 100) for name in "abc")
END = [END_OF_TURN]


def hybrid(**settings):
    return Simulation(**{"blocks": 1000, "state_slots": 40, "budget": 1000, "row_cost": 0.01} | settings)


def cached(simulation, *submits):
    """Ask all at once, check the answers, and give the tokens that each one skipped."""
    names = [str(len(simulation.finished) + index) for index in range(len(submits))]
    for name, submit in zip(names, submits, strict=True):
        simulation.add(name, submit)
    simulation.drain()
    assert [simulation.tokens[name] for name in names] == list(map(right_answer, submits))
    return [simulation.finished[name].cached_tokens for name in names]


@pytest.mark.parametrize("budget", [7, 16, 1000])
@pytest.mark.parametrize(
    ("later", "skipped"),
    [
        pytest.param(([1] * 40, END, [5] * 90), 32, id="system prompt"),
        pytest.param(([1] * 40, END, A, C), 128, id="first item"),
        pytest.param(([1] * 40, END, A, B, [5] * 90), 240, id="last item"),
        pytest.param(([1] * 40, END, A, B, [2] * 50, END, [5] * 90), 288, id="last turn"),
        pytest.param(([1] * 40, END, A, B, [2] * 50, END, [3] * 30), 320, id="prompt"),
    ],
)
def test_a_later_prompt_goes_on_from_the_end_of(later, skipped, budget):
    simulation = hybrid(budget=budget)
    cached(simulation, submission([1] * 40, END, A, B, [2] * 50, END, [3] * 30, max_tokens=40))
    assert cached(simulation, submission(*later)) == [skipped]


def test_snapshots_cost_no_step():
    simulation = hybrid()
    simulation.add("", submission([1] * 40, END, A, B, [2] * 50, END, max_tokens=1, with_pixels=True))
    (chunk,) = simulation.step().chunks
    assert ([count for count, _ in chunk.saves], list(simulation.finished)) == (
        [32, 128, 240, 288, 292],
        [""],
    )


@pytest.mark.parametrize("ahead", [False, True])
def test_an_answer_leaves_one_snapshot_at_its_end(ahead):
    simulation, first = hybrid(ahead=ahead), submission([1] * 20, max_tokens=200)
    cached(simulation, first)
    assert (simulation.stats().used_states, simulation.steps_ahead) == (2, 198 * ahead)
    assert cached(simulation, submission([1] * 20, right_answer(first), [2] * 9)) == [208]


def test_a_third_prompt_goes_on_from_where_two_parted():
    simulation = hybrid()
    assert [cached(simulation, submission([1] * 100, [n] * 100)) for n in (2, 3, 4)] == [[0], [0], [96]]


def test_prompts_in_flight_share_their_common_part_and_choices_their_prompt():
    first, second = (submission([1] * 300, [n] * 20) for n in (2, 3))
    assert cached(hybrid(budget=64), first, first, second, second) == [0, 304, 288, 304]


def test_a_long_text_can_be_entered_at_regular_intervals():
    simulation = hybrid(interval=10)
    cached(simulation, submission([1] * 700))
    assert cached(simulation, submission([1] * 500, [2])) == [480]


def test_a_clip_and_a_long_chat_take_few_snapshots():
    clip = submission(*(unit(str(frame), 64) for frame in range(40)), [1] * 40)
    simulation = hybrid()
    cached(simulation, replace(clip, item_ends=(40 * 64,)))
    assert simulation.stats().used_states == 2
    cached(simulation, submission(*[[1] * 50, END] * 40, max_tokens=1))
    assert simulation.stats().used_states == 2 + MOST_BRANCHES


def test_the_least_recently_used_snapshot_is_evicted_first():
    simulation = hybrid(state_slots=4)
    prompts = [submission([n] * 20) for n in (1, 2, 1, 3, 1, 2)]
    assert [cached(simulation, prompt)[0] for prompt in prompts] == [0, 0, 16, 0, 16, 0]


def test_tenants_share_no_snapshot_and_without_prefix_caching_none_is_taken():
    simulation, plain = hybrid(), hybrid(prefix=False)
    cached(simulation, submission([1] * 40))
    assert cached(simulation, submission([1] * 40, tenant=b"other")) == [0]
    cached(plain, submission([1] * 40, END, A, max_tokens=40))
    assert plain.stats().used_states == 0


def test_a_chunk_that_ran_out_of_memory_leaves_the_state_and_its_snapshots_unspoiled():
    simulation, submit = hybrid(budget=100), submission([1] * 150, END, [2] * 90)
    simulation.add("first", submit)
    simulation.step()
    simulation.short_of_memory = True
    assert simulation.step().chunks[0].start == simulation.step().chunks[0].start == 100
    simulation.drain()
    assert simulation.tokens["first"] == right_answer(submit)
    assert cached(simulation, submission([1] * 150, END, [3] * 9)) == [144]


def test_another_api_key_gets_its_turn_though_one_holds_every_state():
    simulation = hybrid(state_slots=6, seqs=2)
    for n in range(8):
        simulation.add(str(n), replace(submission([n] * 5, max_tokens=300), group=n))
    for _ in range(100):
        simulation.step()
    simulation.add("light", light := replace(submission([9] * 5, max_tokens=3), owner=b"light"))
    for _ in range(6):
        simulation.step()
    assert simulation.tokens["light"] == right_answer(light)
    simulation.drain()
    assert all(
        simulation.tokens[str(n)] == right_answer(submission([n] * 5, max_tokens=300)) for n in range(8)
    )


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("windows", [(None,), (40, None)])
@pytest.mark.parametrize("length", [160, 161, 175])
def test_another_engine_takes_a_prompt_over_with_the_fewest_slots(prefix, windows, length):
    settings = {"state_slots": 4, "budget": 50, "prefix": prefix, "windows": windows, "store": {}}
    writer, prompt = hybrid(**settings), ([1] * 40, END, [2] * (length - 41))
    cached(writer, *[submission(*prompt, max_tokens=1, extra=PREFILL)] * 2)
    handed = (length - 1) // 16 * 16
    assert [token.handover.tokens for token in writer.finished.values()] == [handed] * 2
    assert cached(hybrid(**settings), submission(*prompt, extra=DECODE)) == [handed]


def test_the_store_also_gets_the_branches_and_a_lost_snapshot_costs_only_time():
    first, second = (submission([1] * 9, A, [n] * 60, max_tokens=1, extra=PREFILL) for n in (2, 3))
    cached(hybrid(store=(store := {})), first)
    assert cached(hybrid(store=dict(store)), second) == [96]
    reader = hybrid(store=store)
    reader.add("", first)
    reader.run_a_transfer()
    for key in [key for key in store if isinstance(key, tuple) and key[1] == "state"]:
        del store[key]
    reader.drain()
    assert (reader.tokens[""], reader.finished[""].cached_tokens) == (right_answer(first), 0)
