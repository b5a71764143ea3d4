"""With `noise_tolerance`, the answer is transformers' for the substituted pictures, whatever is cached."""

import copy

import pytest
from PIL import Image

from foveal import LLM, SamplingParams
from tests.support.cameras import marked, noisy, scene
from tests.support.checkpoints import ROWS
from tests.support.clips import every_frame, film, video
from tests.support.families import FAMILIES, KINDS
from tests.support.oracle import Oracle, listed
from tests.support.payloads import fronting, tensor
from tests.support.pictures import noise, user
from tests.support.servers import agrees, details, serving

ON = {"noise_tolerance": True}
TILES = 7  # two rows of three, and the overview
OVERVIEW = 6
STILL = scene(1)
ONE = marked(STILL, 20, 20)  # in tile 0
TWO = marked(ONE, 100, 160)  # and in tile 5


def shots(*scenes):
    return [Image.fromarray(noisy(picture, seed)) for seed, picture in enumerate(scenes)]


def substituted(oracle, messages):
    """The inputs for STILL, STILL, ONE, TWO and TWO, each tile from the picture where it last changed."""
    inputs = oracle.inputs(messages)
    pictures = [[0] * TILES, [0] * TILES, [2, 0, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 3, 3], [2, 0, 0, 0, 0, 3, 3]]
    order = [picture * TILES + tile for tiles in pictures for tile, picture in enumerate(tiles)]
    inputs["pixel_values"] = inputs["pixel_values"][:, order]
    return inputs


async def test_only_changed_tiles_are_encoded_and_no_cache_changes_the_answer(tiny_vision, oracle):
    pictures = shots(STILL, STILL, ONE, TWO, TWO)

    async def check(opening, is_on=True, **fields):
        messages = [user(opening, *pictures, "What changed?")]
        inputs = substituted(oracle, messages) if is_on else oracle.inputs(messages)
        options = {"mm_processor_kwargs": ON} if is_on else {}
        reuse = await agrees(server, messages, oracle.generate(inputs, 6, True), **options, **fields)
        assert reuse.multimodal_tokens == {"image": 5 * TILES * ROWS}
        return reuse.encoded_tokens // ROWS

    async with serving(tiny_vision) as server:
        assert [await check(opening) for opening in ("Look. ", "Look. ", "Now look. ")] == [TILES + 4, 0, 0]
        assert await check("Look. ", is_on=False) == 4 * TILES - 4
        assert await check("Look. ") == 0  # though each picture's own tiles are cached now
        await server.kill_the_engine()
        assert await check("Look. ") == TILES + 4
        await server.chat([user(pictures[4], pictures[1])], 1, cache_salt="other", mm_processor_kwargs=ON)
        assert await check("Look. ", cache_salt="other") == TILES + 4
        await server.audit()


async def test_nothing_is_compared_across_requests_sizes_or_with_a_part_that_opts_out(server):
    async def encoded(*parts):
        return details(await server.chat([user(*parts)], 1, mm_processor_kwargs=ON)).encoded_tokens // ROWS

    first, second, third, fourth, fifth = shots(*[scene(2)] * 5)
    assert [await encoded(first), await encoded(second)] == [TILES, TILES]
    assert await encoded(first, third.resize((195, 130))) == TILES
    assert (
        await encoded(first, user(fourth)["content"][0] | {"mm_processor_kwargs": {"noise_tolerance": 0}})
        == TILES
    )
    assert await encoded(first, fifth) == 0


async def test_a_compressed_file_s_still_frames_are_not_encoded(server, oracle):
    data = film(
        [noisy(picture, seed) for seed, picture in enumerate([STILL] * 3 + [ONE] * 3)], rate=1, crf="23"
    )
    frames = every_frame(data)
    messages, options = [user(video(data), "What happens?")], ON | {"do_sample_frames": False}
    expected = oracle.chat(messages, 6, True, **listed([frames[0]] * 3 + [frames[3]] * 3))
    assert (await agrees(server, messages, expected, mm_processor_kwargs=options)).encoded_tokens == 2 * ROWS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3_vl" else pytest.mark.long) for name in FAMILIES]
)
async def test_every_family_skips_an_unchanged_picture_or_frame(tiny, name):
    oracle, kind, whole = Oracle(tiny(name)), KINDS[name], scene(3, 96, 64)
    first, same, other, still = shots(whole, whole, 255 - whole + 40, 255 - whole + 40)
    small = {"images_kwargs": kind.small}
    async with serving(tiny(name), mm_processor_kwargs=ON | small) as server:
        expected = oracle.chat([user(first, first, other, "?")], 4, True, **copy.deepcopy(small))
        await agrees(server, [user(first, same, other, "?")], expected)
        if kind.sampling is not None:
            messages = [user(video([first, same, same, other, still, still]), "?")]
            await agrees(
                server, messages, oracle.chat(messages, 4, True, **listed([first] * 3 + [other] * 3))
            )
        await server.audit()


async def test_a_remote_worker_gets_the_substituted_tiles_or_the_option_is_refused(tiny_vision, oracle):
    messages = [user(*shots(STILL, STILL, ONE, TWO, TWO))]
    async with fronting(tiny_vision, "vllm") as (server, worker):
        await server.chat(messages, 1, mm_processor_kwargs=ON)
        sent = tensor(worker.requests[-1].mm_inputs.pixel_values)
        wanted = substituted(oracle, messages)["pixel_values"]
        assert sent.flatten().tolist() == wanted.to(sent.dtype).flatten().tolist()
    async with fronting(tiny_vision, "trtllm") as (server, _):
        reply = await server.post(messages, mm_processor_kwargs=ON)
        assert (reply.status_code, reply.json()["error"]["param"]) == (
            400,
            "mm_processor_kwargs.noise_tolerance",
        )


def test_the_python_api_takes_it(tiny_vision):
    with LLM(str(tiny_vision), dtype="float32") as llm:
        messages, params = [user(*shots(STILL, STILL))], SamplingParams(max_tokens=1)
        (output,) = llm.chat(messages, params, mm_processor_kwargs=ON, use_tqdm=False)
        assert output.usage.prompt_tokens_details.encoded_tokens == TILES * ROWS


@pytest.mark.parametrize("value", [-1, 65, "yes", [2]])
async def test_a_bad_tolerance_is_refused_by_name(server, value):
    reply = await server.post([user(noise(0))], mm_processor_kwargs={"noise_tolerance": value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "mm_processor_kwargs.noise_tolerance")


async def test_a_damaged_picture_is_blamed_and_not_the_one_before_it(server):
    first, second = (user(picture)["content"][0] for picture in shots(STILL, STILL))
    second["image_url"]["url"] = second["image_url"]["url"][:4022]
    reply = await server.post([user(first, second)], mm_processor_kwargs=ON)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[1].image_url")
