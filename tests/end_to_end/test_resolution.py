"""An image without a stated budget stops at a cap on a CPU, and shrinks to fit the context on any device."""

import json
import logging

import pytest
from PIL import Image

from foveal import LLM, AsyncLLM, SamplingParams
from tests.support.families.parts import edges
from tests.support.oracle import Oracle
from tests.support.payloads import fronting
from tests.support.pictures import data_url, encoded, image, noise, user
from tests.support.servers import agrees, details, serving

CAP, CONTEXT = 2_097_152, 600
PHOTO = encoded(Image.new("RGB", (4032, 3024), "teal"))
PAGE, ICON = noise(1, 1000, 800), noise(2, 100, 100)
FIRST = "messages[0].content[0].image_url"


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("qwen3_vl"))


@pytest.fixture(scope="module")
async def roomy(tiny):
    async with serving(tiny("qwen3_vl"), device="cpu") as server:
        yield server


@pytest.fixture(scope="module")
async def tight(tiny):
    async with serving(tiny("qwen3_vl"), max_model_len=CONTEXT) as server:
        yield server


def within(oracle, messages, pixels, least=65536):
    return oracle.inputs(messages, images_kwargs=edges(least, pixels))


def length(inputs):
    return inputs["input_ids"].shape[1]


async def counted(server, messages, **fields):
    reply = (await server.post(messages, "/tokenize", **fields)).raise_for_status().json()
    return reply["count"], reply.get("warnings", [])


async def test_on_a_cpu_a_photo_stops_at_the_cap_and_is_named(roomy, oracle):
    messages = [user(PHOTO, ICON, "?")]
    count, (warning,) = await counted(roomy, messages)
    assert count == length(within(oracle, messages, CAP))
    assert warning.startswith(f"{FIRST} was lowered from 11844 to 2028 tokens, since on a CPU")
    assert await counted(roomy, [user(PAGE)]) == (length(oracle.inputs([user(PAGE)])), [])


@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 16_777_216},  # the checkpoint's own
        {"images_kwargs": {"size": {"longest_edge": 16_777_216}}},
    ],
)
async def test_a_stated_budget_is_never_changed(roomy, tight, oracle, options):
    whole = length(oracle.inputs([user(PHOTO)]))
    for server in (roomy, tight):
        assert await counted(server, [user(PHOTO)], mm_processor_kwargs=options) == (whole, [])
        assert await counted(server, [user(image(PHOTO, mm_processor_kwargs=options))]) == (whole, [])
    refused = await tight.post([user(PHOTO)], mm_processor_kwargs=options)
    assert (refused.status_code, "too long" in refused.text) == (400, True)


async def test_other_options_leave_the_cap_but_it_yields_to_min_pixels(roomy, oracle):
    messages = [user(PHOTO)]
    for options in ({"min_pixels": 1000}, {"videos_kwargs": {"max_pixels": 10**8}}, {"detail": "high"}):
        count, _ = await counted(roomy, messages, mm_processor_kwargs=options)
        assert count == length(within(oracle, messages, CAP))
    count, _ = await counted(roomy, messages, mm_processor_kwargs={"min_pixels": 2 * CAP})
    assert count == length(within(oracle, messages, 2 * CAP, least=2 * CAP))


async def test_the_start_logs_the_cap_unless_the_server_states_a_budget(tiny, oracle, caplog):
    caplog.set_level(logging.INFO)
    for options, pixels in (({"max_pixels": 3 * CAP}, 3 * CAP), (None, CAP)):
        async with serving(tiny("qwen3_vl"), mm_processor_kwargs=options) as server:
            assert await server.count([user(PHOTO)]) == length(within(oracle, [user(PHOTO)], pixels))
        assert (f"stops at {CAP} pixels" in caplog.text) == (options is None)


async def test_images_shrink_together_to_the_largest_step_that_leaves_room_for_an_answer(tight, oracle):
    messages = [user(PAGE, " and ", ICON, " or ", PHOTO, "Which is it?")]
    inputs, larger = (within(oracle, messages, pixels) for pixels in (131_072, 196_608))
    text = length(inputs) - int(inputs["mm_token_type_ids"].sum())
    assert length(inputs) <= CONTEXT - (CONTEXT - text) // 4 < length(larger)
    await agrees(tight, messages, oracle.generate(inputs, 4, True))
    count, warnings = await counted(tight, messages)
    assert count == length(inputs)
    assert [warning.partition(" ")[0] for warning in warnings] == [FIRST, FIRST.replace("t[0]", "t[4]")]
    assert all(f"to fit the context of {CONTEXT} tokens" in warning for warning in warnings)


async def test_text_and_a_stated_image_take_their_room_first(tight):
    stated = image(PAGE, mm_processor_kwargs={"max_pixels": 300_000})
    alone = details(await tight.chat([user(PHOTO)], 1)).multimodal_tokens["image"]
    fixed = details(await tight.chat([user(stated)], 1)).multimodal_tokens["image"]
    for other, taken in ((stated, fixed), ("7" * 300, 0)):
        reply = await tight.chat([user(PHOTO, other)], 1)
        assert 0 < details(reply).multimodal_tokens["image"] - taken < alone * 0.6
        assert len(reply.warnings) == 1
    refused = await tight.post([user(PHOTO, "7" * 560)])
    assert (refused.status_code, "too long" in refused.text) == (400, True)


async def test_a_next_turn_by_uuid_finds_the_lowered_image_cached(tight):
    first = await tight.chat([user(image(PAGE, uuid="page"), "What?")], 1, cache_salt="turns")
    turns = [user(image(None, uuid="page"), "What?"), {"role": "assistant", "content": "A"}, user("Why?")]
    second = await tight.chat(turns, 1, cache_salt="turns")
    assert second.warnings == first.warnings
    assert details(second).encoded_tokens == 0 < details(first).encoded_tokens


async def test_an_album_that_would_be_a_million_tokens_fits(roomy):
    count, warnings = await counted(roomy, [user(image(PHOTO, uuid="p"), *[image(None, uuid="p")] * 150)])
    assert (count <= 32768 * 0.76, len(warnings)) == (True, 32)


URL = data_url(PHOTO)
SOURCE = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
BODIES = {
    "/v1/chat/completions": {"messages": [user(PHOTO)], "max_tokens": 1},
    "/v1/responses": {
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": URL}]}],
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": [{"type": "image", "source": SOURCE}]}],
        "max_tokens": 1,
    },
}


@pytest.mark.parametrize("route", BODIES)
async def test_each_protocol_names_a_lowered_image_plain_and_streamed(tight, route):
    plain = (await tight.http.post(route, json=BODIES[route])).json()
    stream = (await tight.http.post(route, json=BODIES[route] | {"stream": True})).text
    first = json.loads(stream.partition("data: ")[2].partition("\n")[0])
    (warning,) = plain["warnings"]
    assert ("was lowered" in warning, first["warnings"]) == (True, [warning])
    usage, count = plain["usage"], await tight.count([user(PHOTO)])
    cached = usage.get("cache_read_input_tokens", 0)
    assert usage.get("prompt_tokens", usage.get("input_tokens")) + cached == count
    if route == "/v1/messages":
        reply = (await tight.http.post(f"{route}/count_tokens", json=BODIES[route])).json()
        assert reply == {"input_tokens": count, "warnings": [warning]}


@pytest.mark.parametrize("kind", ["vllm", "trtllm"])
async def test_a_remote_worker_has_no_cap_and_gets_a_fitted_image_if_it_takes_tensors(tiny, oracle, kind):
    page, crowded = [user(Image.new("RGB", (2000, 1500)))], [user(PAGE, "7" * 3800)]
    async with fronting(tiny("qwen3_vl"), kind, max_model_len=4096) as (server, worker):
        assert await counted(server, page) == (length(oracle.inputs(page)), [])
        reply = await server.post(crowded)
    if kind == "trtllm":
        assert (reply.status_code, "too long" in reply.text, worker.requests) == (400, True, [])
    else:
        assert worker.ids(worker.requests[0]) == within(oracle, crowded, 196_608)["input_ids"][0].tolist()


@pytest.mark.parametrize("name", ["glm4v", "paddleocr_vl", "glm4v_moe"])
async def test_other_families_at_their_own_resolution_stop_at_the_cap_and_fit_the_context(tiny, name):
    page = [user(encoded(Image.new("RGB", (1900, 1400))))]
    async with serving(tiny(name), max_model_len=4096) as server:
        text = await server.count([user("")])
        count, (warning,) = await counted(server, page)
        assert (0.6 * CAP < (count - text - 2) * 28**2 <= CAP, "on a CPU" in warning) == (True, True)
        count, warnings = await counted(server, page * 3)
        assert (4096 * 0.4 < count <= 4096 * 0.76, len(warnings)) == (True, 3)


async def test_a_family_with_tiles_is_never_lowered(tiny_vision):
    async with serving(tiny_vision, max_model_len=100) as server:
        count, warnings = await counted(server, [user(PAGE)])
    assert (count > 100, warnings) == (True, [])


@pytest.mark.long
async def test_python_warns_of_a_lowered_image(tiny):
    settings, params = {"max_model_len": CONTEXT, "dtype": "float32"}, SamplingParams(max_tokens=2)
    with LLM(tiny("qwen3_vl"), **settings) as model, pytest.warns(UserWarning, match="lowered") as caught:
        (output,) = model.chat([user(PAGE)], params, use_tqdm=False)
    assert [(str(warning.message), warning.filename) for warning in caught] == [(*output.warnings, __file__)]
    async with AsyncLLM(tiny("qwen3_vl"), **settings) as model:
        with pytest.warns(UserWarning, match="lowered") as caught:
            outputs = [streamed async for streamed in model.chat([user(PAGE)], params)]
    assert [str(warning.message) for warning in caught] == outputs[-1].warnings == output.warnings
