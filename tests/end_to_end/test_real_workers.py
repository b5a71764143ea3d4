"""A real gRPC worker of vLLM or SGLang against the local engine. docs/backends.md says how to run it."""

import asyncio
import json
import os

import pytest

from foveal.models.download import find_model
from tests.support.checkpoints import SMOLVLM2
from tests.support.clips import film, moving, video
from tests.support.pictures import encoded, noise, photos, user
from tests.support.servers import details, serving, tokens_of
from tests.support.thinker import CITY, CLOCK, TOOLS_TEMPLATE, WEATHER

URL = os.environ.get("FOVEAL_TEST_WORKER", "")
MODEL = os.environ.get("FOVEAL_TEST_WORKER_MODEL", SMOLVLM2)
IS_SGLANG = URL.startswith("sglang:")
SMALL = {"mm_processor_kwargs": {"max_pixels": 50_000}}
HELLO = [user("Name a city.")]

pytestmark = pytest.mark.skipif(not URL, reason="FOVEAL_TEST_WORKER has no float32 worker's URL")
only_vllm = pytest.mark.skipif(IS_SGLANG, reason="only vLLM's protocol has it")


@pytest.fixture(scope="module")
async def local():
    async with serving(find_model(MODEL), kv_cache_mb=512) as server:
        yield server


@pytest.fixture(scope="module")
async def remote():
    async with serving(find_model(MODEL), backend=[URL], dtype="auto") as server:
        yield server


async def agree(local, remote, messages, **fields):
    """The greedy tokens are the same, and the likeliest five have the same probabilities."""
    fields |= {"logprobs": True, "top_logprobs": 5}
    ours, theirs = [await server.chat(messages, 16, **fields) for server in (local, remote)]
    assert (theirs.prompt_token_ids, tokens_of(theirs)) == (ours.prompt_token_ids, tokens_of(ours))
    assert theirs.choices[0].finish_reason == ours.choices[0].finish_reason
    expected, got = (
        [top.logprob for step in reply.choices[0].logprobs.content for top in step.top_logprobs]
        for reply in (ours, theirs)
    )
    is_penalised = fields.keys() & {"presence_penalty", "logit_bias"}
    if not (is_penalised and IS_SGLANG):  # it takes its log probabilities after those
        assert got == pytest.approx(expected, abs=0.01)
    return theirs


async def test_a_photo_gets_the_local_engines_answer_and_an_option_changes_its_count(local, remote):
    messages = [user(encoded(photos()[0], "JPEG"), "What is in this picture?")]
    whole, small = [await agree(local, remote, messages, **fields) for fields in ({}, SMALL)]
    fixed = local.pipeline.checkpoint.info.model_type in ("gemma3", "llava")
    assert fixed or small.usage.prompt_tokens < whole.usage.prompt_tokens
    again = details(await agree(local, remote, messages))
    assert again.cached_tokens > 0 or IS_SGLANG  # it has no prefix cache where it runs transformers' classes


async def test_two_pictures_are_told_apart(local, remote):
    first, second = photos()[1:3]
    for pair in ((first, second), (second, first)):
        await agree(local, remote, [user(pair[0], " and ", pair[1], "What differs?")], **SMALL)


@only_vllm
async def test_a_clip_gets_the_local_engines_answer(local, remote):
    planner = local.pipeline.checkpoint.family.planners.get("video")
    if not (planner and planner.packer):
        pytest.skip("this model's video does not go to vLLM")
    clip = video(film(moving(32, 96, 64)))
    await agree(local, remote, [user(clip, "What happens?")])
    await agree(local, remote, [user(noise(1, 90, 200), " then ", clip, "What happens?")])


async def test_penalties_limits_and_biases_mean_the_same(local, remote):
    await agree(local, remote, HELLO, presence_penalty=0.5, frequency_penalty=1.5, repetition_penalty=1.3)
    first = tokens_of(await local.chat(HELLO, 1))[0]
    await agree(local, remote, HELLO, stop_token_ids=[first])
    await agree(local, remote, HELLO, stop_token_ids=[first], min_tokens=2, logit_bias={"70": 9})


@only_vllm
async def test_a_seed_repeats_its_choices_and_they_differ_from_each_other(remote):
    replies = [await remote.chat(HELLO, 12, 1, seed=2**40, n=2, ignore_eos=True) for _ in range(2)]
    first, again = ([choice.token_ids for choice in reply.choices] for reply in replies)
    assert first == again
    assert first[0] != first[1]


async def test_structured_output_is_kept(remote):
    async def text(**form):
        return (await remote.chat(HELLO, 60, structured_outputs=form)).choices[0].message.content

    assert await text(choice=["Rome?", "Bern."]) in ("Rome?", "Bern.")
    assert (await text(regex=r"\d{3}")).isdigit()
    assert json.loads(await text(json=WEATHER["parameters"]))["city"] in CITY["properties"]["city"]["enum"]


async def test_a_required_tool_is_called():
    tools = [{"type": "function", "function": function} for function in (CLOCK, WEATHER)]
    fields = {
        "tools": tools,
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    named = {"type": "function", "function": {"name": "get_weather"}}
    settings = {"backend": [URL], "dtype": "auto", "chat_template": TOOLS_TEMPLATE}
    async with serving(find_model(MODEL), **settings) as server:
        for choice in ("required", named):
            reply = await server.chat(HELLO, 80, tool_choice=choice, **fields)
            (call,) = reply.choices[0].message.tool_calls
            assert reply.choices[0].finish_reason == "tool_calls"
        assert json.loads(call.function.arguments)["city"] in CITY["properties"]["city"]["enum"]


async def test_streams_that_hang_up_leave_it_serving(local, remote):
    async def hang_up(seed):
        async with await remote.chat(
            [user(noise(seed), "?")], 2000, stream=True, ignore_eos=True, **SMALL
        ) as running:
            await anext(running)

    await asyncio.gather(*map(hang_up, range(4)))
    await agree(local, remote, HELLO)
