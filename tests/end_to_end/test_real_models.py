"""Real weights in float32, against transformers' `generate`. They download on the first run."""

import asyncio
import functools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from foveal.media.resolver import OptionResolver
from foveal.models.download import find_model
from foveal_shared.config import SpeculativeConfig
from tests.support.checkpoints import DOCLING, SMOLLM2, SMOLVLM, SMOLVLM2, SMOLVLM2_500M, with_image_options
from tests.support.clips import film, video
from tests.support.documents import drawn, file_part, pdf, written
from tests.support.oracle import Oracle, sampled
from tests.support.pictures import image, photos, shape, turn, user
from tests.support.servers import details, serving, tokens_of

TOKENS = 32
DESCRIBE = "Describe this image in detail: its colours, its shapes and all else that you see in it."


@pytest.fixture(scope="module")
def one_tile(tmp_path_factory):
    return with_image_options(SMOLVLM2, tmp_path_factory.mktemp("one-tile"), do_image_splitting=False)


@pytest.fixture(scope="module")
def case(one_tile):
    """A function from a number to that conversation and transformers' answer."""
    first, second, third, fourth = photos()
    conversations = [
        [user(first, DESCRIBE)],
        [user(second, DESCRIBE)],
        [user(first, second, "What differs between these two images?")],
        [user(third, "What is this?"), turn("assistant", "A picture."), user("Describe its colours.")],
        [user(first, "What is this?"), turn("assistant", "A picture."), user(fourth, "And this one?")],
        [user("Look closely. ", third, DESCRIBE)],
        [user("Write a long story about a lighthouse.")],
        [turn("system", "Answer in French."), user("What is the capital of France, and why?")],
    ]
    oracle = Oracle(one_tile)
    return functools.cache(
        lambda n: (conversations[n], oracle.chat(conversations[n], TOKENS, ignore_eos=True))
    )


async def check(server, cases, together, **fields):
    asks = [server.chat(messages, TOKENS, ignore_eos=True, **fields) for messages, _ in cases]
    replies = await asyncio.gather(*asks) if together else [await ask for ask in asks]
    assert [(r.prompt_token_ids, tokens_of(r)) for r in replies] == [(a.prompt, a.tokens) for _, a in cases]
    return [details(reply) for reply in replies]


@pytest.mark.parametrize(
    ("numbers", "pictures"),
    [((0, 3, 7), 2), pytest.param(range(8), 4, marks=pytest.mark.long)],
    ids=["3", "8"],
)
async def test_greedy_tokens_are_equal_alone_after_a_prefix_hit_and_in_a_batch(
    one_tile, case, numbers, pictures
):
    cases = list(map(case, numbers))
    async with serving(one_tile) as server:
        await check(server, cases, together=False)
        hits = await check(server, cases, together=False)
        assert [hit.cached_tokens for hit in hits] == [
            (len(answer.prompt) - 1) // 16 * 16 for _, answer in cases
        ]
        fresh = await check(server, cases, together=True, cache_salt="nothing cached")
        assert sum(reuse.encoded_tokens for reuse in fresh) == pictures * 64
        await server.audit()


@pytest.mark.long
async def test_greedy_tokens_are_equal_in_small_chunks_after_an_encoder_hit_and_after_preemption(
    one_tile, case
):
    cases = list(map(case, range(8)))
    settings = {"max_num_batched_tokens": 13, "enable_prefix_caching": False, "kv_cache_mb": 10}  # 14 blocks
    async with serving(one_tile, **settings) as server:
        await check(server, cases, together=False)
        hits = await check(server, cases, together=True)
        assert {(hit.cached_tokens, hit.encoded_tokens) for hit in hits} == {(0, 0)}
        # Two prompts of 6 blocks fit together, and the 8 that each grows to do not.
        before = await server.audit()
        await check(server, cases[:2], together=True)
        assert (await server.audit()).preemptions > before.preemptions


@pytest.mark.long
async def test_the_first_generation_matches_on_a_picture_of_several_tiles():
    folder, messages = find_model(SMOLVLM), [user(photos()[0].resize((800, 190)), DESCRIBE)]
    cases = [(messages, Oracle(folder).chat(messages, TOKENS, ignore_eos=True))]
    async with serving(folder) as server:
        assert (await check(server, cases, together=False))[0].encoded_tokens == 5 * 64
        assert "reads only text and images" in (await server.post([user(video([photos()[0]]))])).text


SIZED = {"size": {"longest_edge": 1024}}
KNOWN_VALUES = [
    ({}, 832, 874),
    (SIZED, 320, 345),
    ({"do_image_splitting": False}, 64, 79),
    ({"max_pixels": 262144}, 64, 79),
]


@pytest.fixture(scope="module")
async def budgeted():
    """The real model, on a server whose default budget is one tile."""
    async with serving(find_model(SMOLVLM2), mm_processor_kwargs={"max_pixels": 262144}) as server:
        yield server


def described(**fields):
    return [user(image(shape("red", size=(1024, 768)), **fields), "Describe this image.")]


@pytest.mark.parametrize("scoped", [False, True], ids=["flat", "scoped"])
@pytest.mark.parametrize(("options", "rows", "tokens"), KNOWN_VALUES, ids=str)
async def test_the_known_counts_hold_on_the_server_the_request_and_the_part(
    budgeted, monkeypatch, options, rows, tokens, scoped
):
    pipeline, options = budgeted.pipeline, {"images_kwargs": options} if scoped else options
    for default, request, part in [(options, None, None), (None, options, None), (None, None, options)]:
        monkeypatch.setattr(
            pipeline, "options", OptionResolver(pipeline.checkpoint.family.planners, default, None)
        )
        messages = described(mm_processor_kwargs=part)
        assert await budgeted.count(messages, mm_processor_kwargs=request) == tokens
        if options not in ({}, {"images_kwargs": {}}):  # the command's long test runs all 13 tiles
            reply = await budgeted.chat(messages, 1, mm_processor_kwargs=request)
            assert (reply.usage.prompt_tokens, details(reply).multimodal_tokens) == (tokens, {"image": rows})


async def test_a_request_s_size_beats_the_server_s_budget_and_a_part_s_detail_beats_both(budgeted):
    assert await budgeted.count(described()) == 79
    assert await budgeted.count(described(), mm_processor_kwargs=SIZED) == 345
    low = described()
    low[0]["content"][0]["image_url"]["detail"] = "low"
    reply = await budgeted.chat(low, 1, mm_processor_kwargs=SIZED)
    assert (reply.usage.prompt_tokens, details(reply).multimodal_tokens) == (79, {"image": 64})


@pytest.mark.long
async def test_greedy_tokens_on_a_video_equal_those_of_transformers(budgeted):
    data = film([np.asarray(photo.resize((320, 240))) for photo in photos()[:3] for _ in range(10)])
    messages = [user("Watch: ", video(data), "What happens in this video?")]
    expected = Oracle(find_model(SMOLVLM2)).chat(messages, TOKENS, ignore_eos=True, **sampled(data))
    (reuse,) = await check(budgeted, [(messages, expected)], together=False)
    assert reuse.multimodal_tokens == {"video": 3 * 64}


@pytest.mark.long
async def test_the_500m_model_answers_rightly_about_a_picture_and_a_clip():
    settings = {"dtype": "auto", "mm_processor_kwargs": {"max_pixels": 262144}}
    questions = {
        "red": user(shape("red"), "What colour is the circle?"),
        "square": user(shape("blue", "rectangle"), "Describe this image in one sentence."),
        "green": user(video([shape("green")] * 2), "What colour is the circle in this video?"),
    }
    async with serving(find_model(SMOLVLM2_500M), **settings) as server:
        for word, question in questions.items():
            answer = (await server.chat([question], 24)).choices[0].message.content.lower()
            assert word in answer


@pytest.mark.long
async def test_granite_docling_reads_a_page_as_transformers_does(tmp_path):
    page, words = Image.new("RGB", (512, 512), "white"), "The harbour opens at seven."
    ImageDraw.Draw(page).text((40, 60), words, "black", ImageFont.load_default(28))
    folder = with_image_options(DOCLING, tmp_path, do_image_splitting=False)
    messages = [user(page, "Convert this page to docling.")]
    expected = Oracle(folder).chat(messages, 40)
    async with serving(folder) as server:
        reply = await server.chat(messages, 40, skip_special_tokens=False)
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
    assert words in reply.choices[0].message.content
    assert "<doctag>" in reply.choices[0].message.content


@pytest.mark.long
async def test_granite_docling_reads_a_pdf_as_transformers_does_with_drafts_from_its_text(tmp_path):
    words = "The harbour opens at seven, when\nthe first ferry leaves for the islands."
    data, question = pdf(written(words, 20, 40, 440), box=(512, 512)), "Convert this page to docling."
    folder = with_image_options(DOCLING, tmp_path, size={"longest_edge": 1024})
    expected = Oracle(folder).chat([user(drawn(data, dpi=144), question)], 48)
    for drafts, least in ((15, 8), (0, 0)):
        async with serving(
            folder, speculative_config=SpeculativeConfig(num_speculative_tokens=drafts)
        ) as server:
            reply = await server.chat([user(file_part(data), question)], 48)
        assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
        assert least <= reply.usage.completion_tokens_details.accepted_prediction_tokens <= 48 * drafts


async def test_a_text_model_matches_and_answers_rightly():
    folder, messages = find_model(SMOLLM2), [{"role": "user", "content": "What is the capital of France?"}]
    expected = Oracle(folder).chat(messages, TOKENS)
    async with serving(folder) as server:
        reply = await server.chat(messages, TOKENS)
    assert tokens_of(reply) == expected.tokens
    assert "Paris" in reply.choices[0].message.content
