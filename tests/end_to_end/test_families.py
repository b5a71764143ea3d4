"""Every family through a real server, against transformers on the same tiny random weights."""

import asyncio
import copy
import re
from typing import NamedTuple

import pytest
import torch
from PIL import Image

from foveal.errors import StartError
from tests.support.clips import film, moving, video
from tests.support.families import FAMILIES, KINDS, ONLY_TUNED, OTHERS
from tests.support.families.parts import REFERENCE, WINDOW
from tests.support.oracle import Answer, Oracle, listed, sampled
from tests.support.pictures import image, noise, user
from tests.support.servers import agrees, details, serving

TOKENS = 6
FIRST, SECOND = noise(1, 150, 70), noise(2, 90, 200)
FRAMES = [noise(seed, 96, 64) for seed in range(10, 16)]
CLIP = film(moving(32, 96, 64))
ALL = FAMILIES | OTHERS
REPEATS = ("qwen3_5_moe", "glm_ocr", "idefics3", "llava_next")  # most of their code is another family's


def quick_for(*names):
    """Every family as a parameter, with all but these marked long."""
    return [pytest.param(name, marks=() if name in names else pytest.mark.long) for name in ALL]


class Case(NamedTuple):
    messages: list
    fields: dict
    expected: Answer


class Family:
    def __init__(self, name, folder):
        self.name, self.folder, self.kind, self.oracle = name, folder, KINDS[name], Oracle(folder)
        self.has_video = self.kind.sampling is not None

    def case(self, *parts, theirs=None, tokens=TOKENS, **ours):
        """`theirs` are the processor's arguments for a clip, and `ours` the options that mean the same."""
        messages, small = [user(*parts)], {"images_kwargs": self.kind.small}
        inputs = self.oracle.inputs(messages, **copy.deepcopy(small), **theirs or {})
        return Case(
            messages, {"mm_processor_kwargs": small | ours}, self.oracle.generate(inputs, tokens, True)
        )

    def cases(self, opening):
        cases = [
            self.case(opening, FIRST, "What is it?"),
            self.case(opening, FIRST, " and ", SECOND, "Compare."),
        ]
        if self.has_video:
            sampling = {"num_frames": 4} if "num_frames" in self.kind.sampling else {}
            theirs = sampled(CLIP, **self.kind.sampling | sampling)
            cases.append(self.case(opening, video(CLIP), "What happens?", theirs=theirs, **sampling))
            cases.append(
                self.case(opening, SECOND, " then ", video(FRAMES[:3]), "Well?", theirs=listed(FRAMES[:3]))
            )
        return cases


@pytest.fixture(scope="module", params=quick_for(*ALL.keys() - REPEATS))
def family(request, tiny):
    return Family(request.param, tiny(request.param))


@pytest.fixture(scope="module")
def cases(family):
    return family.cases("Look. ")


@pytest.fixture(scope="module")
async def served(family):
    """A server whose prefill chunks end in the middle of blocks, grids and windows."""
    async with serving(family.folder, max_num_batched_tokens=57, kv_cache_mb=16) as server:
        yield server
        await server.audit()


async def check(server, cases, **fields):
    """Send all the cases at once, so that they share batches."""
    asks = (agrees(server, case.messages, case.expected, **case.fields, **fields) for case in cases)
    return await asyncio.gather(*asks)


async def test_chunked_answers_equal_transformers_cold_and_after_prefix_and_encoder_hits(
    family, cases, served
):
    assert "gemma" not in family.name or min(len(case.expected.prompt) for case in cases) > WINDOW
    cold = [(await check(served, [case]))[0] for case in cases]
    assert cold[0].encoded_tokens == cold[0].multimodal_tokens["image"]

    for case, hit in zip(cases, await check(served, cases), strict=True):
        prompt = case.expected.prompt
        blocks = (len(prompt) - 1) // 16 * 16
        row_ends = [
            end for end in range(blocks + 1, len(prompt)) if prompt[end - 2] == prompt[end - 1] != prompt[end]
        ]
        assert hit.cached_tokens in (blocks, *row_ends)
        assert hit.encoded_tokens == 0

    hits = await check(served, family.cases("Another opening, which moves every position. "))
    assert {hit.encoded_tokens for hit in hits} == {0}
    assert min(hit.cached_tokens for hit in hits) == 0


async def test_batched_answers_equal_transformers_on_either_path_and_after_a_restart(family, cases):
    has_one_path = REFERENCE in family.kind.path or family.name in ONLY_TUNED
    for impl in ["auto"] if has_one_path else ["auto", "transformers"]:
        async with serving(family.folder, max_num_batched_tokens=2**20, model_impl=impl) as server:
            await check(server, cases)
            if impl == "auto":  # the frontend remembers the keys, so a new engine has to ask for the pixels
                await server.kill_the_engine()
                await check(server, cases)
                assert (await server.audit()).asked_units


@pytest.mark.parametrize("name", ONLY_TUNED)
async def test_the_reference_path_is_refused_for_a_decoder_that_it_cannot_run(tiny, name):
    with pytest.raises(StartError, match="--model-impl transformers"):
        async with serving(tiny(name), model_impl="transformers"):
            pass


@pytest.mark.parametrize("family", quick_for("qwen3_5", "gemma4_moe", "lfm2_vl"), indirect=True)
async def test_requests_that_preempt_each_other_equal_transformers(family):
    """The drill's caches hold three such requests. Of the twelve, some share a prompt and some evict it."""
    case = family.case("Look. ", FIRST, "Say more.", tokens=50)
    context = (len(case.expected.prompt) + 50) * 3 // 2
    async with serving(
        family.folder, fault_hooks=True, max_model_len=context, max_num_batched_tokens=57
    ) as server:
        await asyncio.gather(*(check(server, [case] * 3, cache_salt=salt) for salt in "abcd"))
        assert (await server.audit()).preemptions


@pytest.mark.parametrize("family", quick_for("gemma3", "qwen3_vl", "qwen3_5", "gemma4"), indirect=True)
async def test_another_server_and_path_take_over_rows_and_blocks_from_the_store(family, cases, tmp_path):
    other = "auto" if family.name in ONLY_TUNED else "transformers"
    async with serving(family.folder, store=str(tmp_path)) as server:
        await check(server, cases, kv_transfer_params={"do_remote_decode": True})
    async with serving(family.folder, store=str(tmp_path), model_impl=other) as server:
        for case, hit in zip(cases, await check(server, cases), strict=True):
            assert (len(case.expected.prompt) - hit.cached_tokens <= 16, hit.encoded_tokens) == (True, 0)
    # At 16 bits other chunks would round differently, and encoding takes a part of a step's budget.
    async with serving(
        family.folder, store=str(tmp_path), dtype="bfloat16", max_num_batched_tokens=2**20
    ) as server:
        replies = []
        for _ in range(2):
            replies.append(await server.chat(cases[1].messages, 1, logprobs=True, **cases[1].fields))
            await server.kill_the_engine()
    assert (replies[1].choices, details(replies[1]).encoded_tokens) == (replies[0].choices, 0)


async def test_a_prefix_hit_that_ends_inside_an_image_changes_nothing(family, served):
    """The block that holds the image's last rows also holds the question."""
    for opening in ("", "Now, look at it:"):
        first, second = (family.case(opening, SECOND, end) for end in ("Why?", "Who made that?"))
        await check(served, [first], cache_salt="inside")
        (hit,) = await check(served, [second], cache_salt="inside")
        assert (bool(hit.cached_tokens), hit.encoded_tokens) == (True, 0)


async def test_a_list_of_frames_that_slid_encodes_only_what_is_new(family, served):
    if not family.has_video:
        reply = await served.post([user(video(FRAMES))])
        assert (reply.status_code, "reads only text and images" in reply.text) == (400, True)
        return
    before, after = (
        family.case(video(frames), "And?", theirs=listed(frames)) for frames in (FRAMES[:4], FRAMES[2:])
    )
    (first,), (second,) = (
        await check(served, [before], cache_salt="a"),
        await check(served, [after], cache_salt="a"),
    )
    assert first.encoded_tokens == first.multimodal_tokens["video"]
    assert second.encoded_tokens == first.encoded_tokens // 2


async def test_a_uuid_serves_what_it_names_and_typed_placeholders_stay_text(family, cases, served):
    named = [[user("Look. ", image(picture, uuid="it"), "What is it?")] for picture in (FIRST, None)]
    for messages in named:
        await agrees(served, messages, cases[0].expected, **cases[0].fields)
    typed = "".join(served.pipeline.checkpoint.family.placeholders.values())
    reply = await served.chat([user(typed, FIRST, typed)], 1, **cases[0].fields)
    rows = details(reply).multimodal_tokens["image"]
    assert reply.prompt_token_ids.count(family.oracle.model.config.image_token_id) == rows


async def test_a_request_never_changes_what_the_next_one_counts(family, served):
    messages = [user(Image.new("RGB", (700, 500)), "?")]
    default = len(family.oracle.inputs(messages)["input_ids"][0])
    overrides = [
        {"max_pixels": 5000},
        {"images_kwargs": {"max_pixels": 200_000}},
        {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 100, "crop_to_patches": False},
        {"size": {"longest_edge": 400}},
        {"max_pixels": "lots"},
    ]

    async def count(options):
        return (await served.post(messages, "/tokenize", mm_processor_kwargs=options)).json().get("count")

    alone = []
    for options in overrides:
        alone.append(await count(options))
        assert await count(None) == default
    assert set(alone) - {default, None} or family.name == "llava"  # its count never moves
    mixed = [sent for options in overrides * 4 for sent in (options, None)]
    assert await asyncio.gather(*map(count, mixed)) == [
        expected for n in alone * 4 for expected in (n, default)
    ]


@pytest.mark.parametrize(("width", "height"), [(1, 1), (3000, 8), (8, 3000)])
async def test_a_speck_or_a_strip_gets_an_answer_or_the_model_s_limit(family, served, width, height):
    reply = await served.post([user(noise(0, width, height))], mm_processor_kwargs={"max_pixels": 200_000})
    assert reply.status_code == 200 or (
        reply.status_code == 400 and re.search("200:1|than 200|limits", reply.text)
    ), reply.text


async def test_qwen2_5_tells_the_same_frames_at_two_rates_apart_and_encodes_them_once(tiny):
    family = Family("qwen2_5_vl", tiny("qwen2_5_vl"))
    slow, fast = (
        family.case(video(FRAMES), "How long?", theirs=listed(FRAMES, fps), fps=fps) for fps in (0.3, 5)
    )
    assert slow.expected.prompt == fast.expected.prompt
    assert not torch.allclose(slow.expected.logits[0], fast.expected.logits[0], atol=0.01)
    async with serving(family.folder) as server:
        await check(server, [slow])
        (hit,) = await check(server, [fast])
    assert hit.encoded_tokens == 0
