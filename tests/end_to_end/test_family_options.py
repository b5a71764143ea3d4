"""The options that only one family has, through the server."""

import numpy as np
import pytest

from foveal.llm.prompts import read_prompt
from foveal.server.reading.fields import Reader
from tests.support.checkpoints import tiny_tokenizer
from tests.support.clips import film, moving, video
from tests.support.families import save
from tests.support.families.parts import edges, square
from tests.support.families.tiles import llava
from tests.support.oracle import Oracle, listed, sampled
from tests.support.pictures import image, noise, shape, user
from tests.support.servers import agrees, details, serving

both_forms = pytest.mark.parametrize(
    "form", [dict, lambda options: {"images_kwargs": options}], ids=["flat", "scoped"]
)
LARGE = shape("red", size=(1024, 1024))


@pytest.fixture(scope="module")
async def qwen(tiny):
    async with serving(tiny("qwen2_vl")) as server:
        yield server


@pytest.fixture(scope="module")
async def onevision(tiny):
    async with serving(tiny("llava_onevision")) as server:
        yield server


@both_forms
@pytest.mark.parametrize(
    ("options", "rows", "tokens"),
    [
        ({}, 1369, 1391),
        ({"max_pixels": 200704}, 256, 278),
        ({"max_pixels": 50176}, 64, 86),
        ({"merge_kernel_size": [2, 2]}, 1369, 1391),
    ],
    ids=str,
)
async def test_qwen2_vl_has_the_known_counts(qwen, tiny, form, options, rows, tokens):
    around = len(Oracle(tiny("qwen2_vl")).inputs([user(noise(0, 56, 56))])["input_ids"][0]) - 4
    messages = [user(LARGE, "?" * (22 - around))]
    assert len(tiny_tokenizer().encode("??")) == 2
    reply = await qwen.chat(messages, 1, mm_processor_kwargs=form(options))
    assert (details(reply).multimodal_tokens, reply.usage.prompt_tokens) == ({"image": rows}, tokens)
    assert await qwen.count(messages, mm_processor_kwargs=form(options)) == tokens
    assert ("merge_kernel_size" in str(getattr(reply, "warnings", None))) == ("merge_kernel_size" in options)


async def test_a_request_may_ask_for_more_than_the_server_s_budget(tiny):
    async with serving(tiny("qwen2_vl"), mm_processor_kwargs={"max_pixels": 50176}) as server:
        for options, rows in [
            (None, 64),
            ({"max_pixels": 200704}, 256),
            (edges(3136, 2**21), 1369),
            (None, 64),
        ]:
            reply = await server.chat([user(LARGE)], 1, mm_processor_kwargs=options)
            assert details(reply).multimodal_tokens == {"image": rows}


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (LARGE, {"patch_size": 16}, "mm_processor_kwargs.patch_size must be 14"),
        (LARGE, {"min_pixels": 10**9}, "mm_processor_kwargs.min_pixels must be an integer from 1 to"),
        (LARGE, {"min_pixels": 2 * 10**8, "max_pixels": 10**9}, "above the limit of 200000000 pixels"),
        (LARGE, {"min_pixels": 10**8, "max_pixels": 10**9}, "the prompt is too long"),
        (LARGE, {"do_resize": False}, "without do_resize, both must divide by 28"),
        (video([noise(0)] * 100), {"min_pixels": 10**8, "max_pixels": 10**9}, "tokens, above the limit of"),
        (video(b"no clip"), {}, "content[0].video_url is not a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_qwen_cannot_take_is_a_400_that_says_why(qwen, part, options, message):
    reply = await qwen.post([user(part)], mm_processor_kwargs=options)
    assert (reply.status_code, message in reply.text) == (400, True), reply.text


async def test_a_turned_clip_is_planned_as_it_is_shown(qwen, tiny):
    data = film(moving(10, 112, 56), prepare=lambda stream: stream.set_display_rotation(90))
    upright = sampled(data, fps=2)
    upright["videos"] = [[np.rot90(upright["videos"][0][0], axes=(1, 2)).copy()]]
    messages = [user(video(data))]
    await agrees(qwen, messages, Oracle(tiny("qwen2_vl")).chat(messages, 3, True, **upright))


async def test_a_still_pair_of_frames_is_the_unit_of_that_image(qwen, tiny):
    picture = noise(77, 84, 56)
    await qwen.chat([user(picture)], 1)
    messages = [user(video([picture] * 5))]
    expected = Oracle(tiny("qwen2_vl")).chat(messages, 3, True, **listed([picture] * 5))
    assert (await agrees(qwen, messages, expected)).encoded_tokens == 0


async def test_a_picture_whose_attention_runs_in_pieces_gives_the_same_answer(qwen, tiny):
    messages = [user(noise(5, 840, 560))]  # 2400 patches
    await agrees(qwen, messages, Oracle(tiny("qwen2_vl")).chat(messages, 3, True))


async def test_max_pixels_lowers_onevision_s_count_alike_flat_or_scoped(onevision, tiny):
    messages, oracle = [user(noise(0, 1000, 700))], Oracle(tiny("llava_onevision"))
    pinpoints = [pair for pair in oracle.model.config.image_grid_pinpoints if pair[0] * pair[1] <= 300_000]
    oracle.model.config.image_grid_pinpoints = oracle.processor.image_processor.image_grid_pinpoints = (
        pinpoints
    )
    expected = oracle.chat(messages, 3, True)
    for options in ({"max_pixels": 300_000}, {"images_kwargs": {"max_pixels": 300_000}}):
        await agrees(onevision, messages, expected, mm_processor_kwargs=options)
    assert len(expected.prompt) < await onevision.count(messages)


@both_forms
@pytest.mark.parametrize(
    "options",
    [square(224), {"size": {"shortest_edge": 448}}, {"image_grid_pinpoints": [[100, 384]]}],
    ids=str,
)
async def test_a_size_that_onevision_s_weights_cannot_run_is_a_400(onevision, form, options):
    reply = await onevision.post([user(LARGE)], mm_processor_kwargs=form(options))
    error = reply.json()["error"]
    assert (reply.status_code, next(iter(options)) in error["param"], "384" in error["message"]) == (
        400,
        True,
        True,
    )
    assert await onevision.count([user(LARGE)], mm_processor_kwargs=form(square(384))) > 729


async def test_onevision_shrinks_the_rows_of_more_than_nine_tiles_as_transformers_does(onevision, tiny):
    messages = [user(noise(0, 1500, 1130))]
    await agrees(onevision, messages, Oracle(tiny("llava_onevision")).chat(messages, 2, True))


async def test_gemma_s_crops_and_prompts_of_ids_equal_transformers(tiny):
    messages, oracle = [user("See:\n", noise(0, 700, 260), "\nWell?")], Oracle(tiny("gemma3"))
    async with serving(tiny("gemma3")) as server:
        expected = oracle.chat(messages, 3, True, do_pan_and_scan=True)
        reuse = await agrees(server, messages, expected, mm_processor_kwargs={"do_pan_and_scan": True})
        assert reuse.multimodal_tokens == {"image": 3 * 256}
        low = [user(image(noise(0, 700, 260), detail="low"))]
        assert await server.count(low, mm_processor_kwargs={"do_pan_and_scan": True}) < 2 * 256

        ids = oracle.tokenizer.encode("a<start_of_image>")
        given = {"prompt_token_ids": ids, "multi_modal_data": {"image": noise(0)}}
        prepared = await server.prepare(read_prompt(Reader(), server.pipeline.options, given, "prompt"))
        assert prepared.tokens == oracle.processor(text="a<start_of_image>", images=noise(0))["input_ids"][0]


async def test_llava_pads_to_a_square_where_its_processor_does(tmp_path):
    messages, oracle = [user(noise(0, 91, 40))], Oracle(save(tmp_path, *llava(images="Llava")))
    async with serving(tmp_path) as server:
        await agrees(
            server,
            messages,
            oracle.chat(messages, 3, True, do_pad=True),
            mm_processor_kwargs={"do_pad": True},
        )
        reply = await server.post(messages, mm_processor_kwargs={"do_center_crop": False})
    assert reply.json()["error"]["param"] == "mm_processor_kwargs.do_center_crop"


async def test_the_generic_family_lowers_a_count_and_refuses_what_its_weights_cannot_run(tiny):
    messages = [user(noise(0, 900, 600))]
    async with serving(tiny("llava_next")) as server:
        low = await server.chat(messages, 1, mm_processor_kwargs={"detail": "low"})
        assert low.usage.prompt_tokens == await server.count(messages, mm_processor_kwargs={"detail": "low"})
        assert low.usage.prompt_tokens < await server.count(messages)
        for options in (
            {"crop_size": {"height": 224}},
            {"do_center_crop": False, "size": {"shortest_edge": 100}},
        ):
            assert (await server.post(messages, mm_processor_kwargs=options)).status_code == 400
        reply = await server.post(messages, mm_processor_kwargs={"device": "cuda", "return_tensors": "np"})
        assert len(reply.json()["warnings"]) == 2
