"""`repetition_detection` ends a loop. The oracle is vLLM's rule, stated plainly."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal import LLM, RepetitionDetectionParams, SamplingParams
from foveal.outputs.repetition import LoopDetector
from foveal_shared.sampling import RepetitionDetection
from tests.support.pictures import user
from tests.support.protocols import MESSAGES, RESPONSES, question
from tests.support.servers import tokens_of

LOOPING = {"logit_bias": {"150": 100}, "repetition_detection": {"max_pattern_size": 3, "min_count": 5}}


@given(st.lists(st.integers(0, 1), max_size=40), st.integers(0, 3), st.integers(3, 6), st.integers(2, 4))
def test_a_loop_is_found_exactly_when_the_answer_ends_in_enough_copies(tokens, least, most, copies):
    detector = LoopDetector(RepetitionDetection(most, least, copies))
    for end, token in enumerate(tokens, 1):
        sizes = (size for size in range(least or 1, most + 1) if size * copies <= end)
        expected = any(
            tokens[end - size * copies : end] == tokens[end - size : end] * copies for size in sizes
        )
        assert detector.push(token) == expected


async def test_each_choice_ends_at_its_loop_and_leaves_the_engine(server):
    before = (await server.stats()).generated_tokens
    reply = await server.chat([user("a")], 3000, n=2, **LOOPING)
    assert [(choice.token_ids, choice.finish_reason) for choice in reply.choices] == [
        ([150] * 5, "repetition")
    ] * 2
    assert (await server.audit()).generated_tokens - before < 3000
    chunks = [chunk async for chunk in await server.chat([user("a")], 3000, stream=True, **LOOPING)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["repetition"]
    assert len(tokens_of(await server.chat([user("a")], 3000, min_tokens=9, **LOOPING))) == 9
    assert len(tokens_of(await server.chat([user("a")], 20, **LOOPING | {"repetition_detection": {}}))) == 20


async def test_the_other_protocols_say_that_the_answer_is_not_whole(server):
    response, message = [
        (await server.http.post(route, json=question(route) | LOOPING | {"max_tokens": 99})).json()
        for route in (RESPONSES, MESSAGES)
    ]
    assert (response["status"], response["incomplete_details"]["cause"]) == ("incomplete", "repetition")
    assert (message["stop_reason"], message["finish_reason"]) == ("max_tokens", "repetition")
    assert response["usage"]["output_tokens"] == message["usage"]["output_tokens"] == 5


@pytest.mark.parametrize(
    "rule",
    [
        7,
        {"max_pattern_size": 3},
        {"min_pattern_size": 2},
        {"max_pattern_size": 10**9, "min_count": 2},
        {"min_count": 2**70},
    ],
    ids=str,
)
async def test_a_wrong_rule_is_refused(server, rule):
    reply = await server.post([user("a")], repetition_detection=rule)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "repetition_detection")


def test_python_takes_vllm_s_class(tiny_vision):
    rule = RepetitionDetectionParams(max_pattern_size=3, min_count=5)
    with LLM(tiny_vision, dtype="float32") as llm:
        params = SamplingParams(max_tokens=99, logit_bias={150: 100}, repetition_detection=rule)
        (answer,) = llm.generate("a", params, use_tqdm=False)[0].outputs
    assert (answer.token_ids, answer.finish_reason) == ([150] * 5, "repetition")
