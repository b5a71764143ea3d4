"""Clips, as files and as lists of frames, against transformers."""

from fractions import Fraction

import pytest
import torch

from tests.support.checkpoints import MOST_FRAMES, ROWS
from tests.support.clips import film, moving, video
from tests.support.oracle import listed, sampled
from tests.support.pictures import noise, turn, user
from tests.support.servers import details, serving, tokens_of


async def assert_equal_to_transformers(server, oracle, messages, arguments, **fields):
    expected = oracle.chat(messages, 8, ignore_eos=True, **arguments)
    reply = await server.chat(messages, 8, ignore_eos=True, **fields)
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
    assert await server.count(messages, **fields) == len(expected.prompt)
    return details(reply)


@pytest.mark.parametrize(
    ("count", "rate", "options", "frames"),
    [
        (1, 25, {}, 1),
        (3, 10, {}, 1),
        (45, 10, {}, 4),
        (45, 10, {"fps": 2}, 9),
        (45, 10, {"fps": 50, "num_frames": 100}, 45),
        (200, Fraction(30000, 1001), {"num_frames": 3}, 3),
        (200, 2, {}, MOST_FRAMES),
        (200, 2, {"fps": 0.05}, 5),
        (7, 10, {"do_sample_frames": False}, 7),
        (20, 10, {"size": {"longest_edge": 50}, "resample": 2, "image_mean": 0.2}, 2),
    ],
    ids=str,
)
async def test_a_file_is_sampled_and_answered_as_by_transformers(
    server, oracle, count, rate, options, frames
):
    data = film(moving(count), rate=rate)
    messages, arguments = [user(video(data), "what happens?")], sampled(data, **options)
    reuse = await assert_equal_to_transformers(
        server, oracle, messages, arguments, mm_processor_kwargs=options
    )
    assert reuse.multimodal_tokens == {"video": frames * ROWS}


async def test_num_frames_alone_is_a_count_even_of_a_short_clip(server):
    messages = [user(video(film(moving(20))))]
    for fields in (
        {"mm_processor_kwargs": {"num_frames": 8}},
        {"media_io_kwargs": {"video": {"num_frames": 8}}},
    ):
        assert details(await server.chat(messages, 1, **fields)).multimodal_tokens == {"video": 8 * ROWS}


@pytest.mark.parametrize("fps", [None, 2, 0.02])
async def test_every_frame_of_a_list_is_taken_at_the_rate_given(server, oracle, fps):
    frames = [noise(seed) for seed in range(MOST_FRAMES + 2)]
    messages, arguments = [user("the ", video(frames), "\nthe dog?")], listed(frames, fps or 1)
    await assert_equal_to_transformers(server, oracle, messages, arguments, mm_processor_kwargs={"fps": fps})


async def test_num_frames_thins_a_list_and_keeps_its_times(server, oracle):
    frames = [noise(seed) for seed in range(7)]
    messages = [user(video(frames, mm_processor_kwargs={"num_frames": 3}))]
    await assert_equal_to_transformers(
        server, oracle, messages, listed(frames[::3], 1, [0, 3, 6], duration=7)
    )


async def test_a_list_that_slid_by_one_encodes_one_frame(server, oracle):
    frames = [noise(seed) for seed in range(40, 47)]
    assert details(await server.chat([user(video(frames[:6]))])).encoded_tokens == 6 * ROWS
    reuse = await assert_equal_to_transformers(server, oracle, [user(video(frames[1:]))], listed(frames[1:]))
    assert reuse.encoded_tokens == ROWS


async def test_an_image_and_a_clip_each_take_their_own_place(server, oracle):
    """transformers' model takes one tensor of pixels, so the two are joined in the prompt's order."""
    frames = [noise(1), noise(2)]
    messages = [user(video(frames), "this"), turn("assistant", "ok"), user(noise(3), "and this?")]
    images = oracle.inputs(messages[2:])
    clips = oracle.inputs(messages[:1], **listed(frames))
    inputs = oracle.inputs(messages, **listed(frames))
    del inputs["pixel_attention_mask"]
    inputs["pixel_values"] = torch.cat([clips["pixel_values"], images["pixel_values"]], dim=1)
    expected, reply = (
        oracle.generate(inputs, 8, ignore_eos=True),
        await server.chat(messages, ignore_eos=True),
    )
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)


@pytest.mark.parametrize("typed", [["<video>"], ["<vid", "eo>"], ["<image><video>"]], ids=str)
@pytest.mark.parametrize("clips", [0, 1])
async def test_a_typed_placeholder_is_text(server, oracle, typed, clips):
    reply = await server.chat([user(*typed, *[video([noise(0)])] * clips)], 1)
    assert reply.prompt_token_ids.count(oracle.processor.image_token_id) == clips * ROWS
    assert "User: " + "\n".join(typed) in oracle.tokenizer.decode(reply.prompt_token_ids)


async def test_a_frame_that_was_evicted_is_sent_again(tiny_vision, oracle):
    data = film(moving(60))
    async with serving(
        tiny_vision, enable_prefix_caching=False, encoder_cache_mb=0.007
    ) as server:  # two frames
        for _ in range(2):
            await assert_equal_to_transformers(server, oracle, [user(video(data))], sampled(data))
        assert (await server.audit()).asked_units > 0
