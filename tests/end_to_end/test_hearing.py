"""A model that sees and hears: sounds beside pictures, and the sound of a clip, on a tiny Gemma 4."""

import asyncio

import numpy as np
import pytest

from foveal import LLM, SamplingParams
from tests.support.clips import film, moving, video, with_sound
from tests.support.oracle import Oracle, listed, sampled
from tests.support.pictures import encoded, noise, user
from tests.support.servers import agrees, details, serving
from tests.support.sounds import RATE, melody, recording, sound

WAVE, OTHER = melody(1.503), melody(0.4, seed=1)
PICTURE = noise(1, 150, 70)
MUTE = film(moving(16, 96, 64))
CLIP = with_sound(MUTE, WAVE)
SMALL = {"max_soft_tokens": 70, "num_frames": 2}
FRAME_ROWS = 2 * 60


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("gemma4"))


@pytest.fixture(scope="module")
async def served(tiny):
    async with serving(tiny("gemma4"), max_num_batched_tokens=57, mm_processor_kwargs=SMALL) as server:
        yield server
        await server.audit()


def answer(oracle, *parts, clip=None):
    """transformers' answer. An array is a sound, and the part `video(None)` is the clip."""
    waves = [part for part in parts if isinstance(part, np.ndarray)]
    messages = [user(*(sound(None) if isinstance(part, np.ndarray) else part for part in parts))]
    options = ({"audio": waves} if waves else {}) | (sampled(clip, num_frames=2) if clip else {})
    return oracle.chat(messages, 6, True, max_soft_tokens=70, **options)


def ask(*parts):
    return [user(*(sound(recording(part)) if isinstance(part, np.ndarray) else part for part in parts))]


async def test_sounds_beside_pictures_equal_transformers_batched_and_after_each_hit(served, oracle):
    async def check(opening):
        cases = [(opening, WAVE, "Who is it?"), (opening, OTHER, " and ", PICTURE, WAVE, "?")]
        return await asyncio.gather(*(agrees(served, ask(*case), answer(oracle, *case)) for case in cases))

    cold = await check("Listen. ")
    assert [counts.multimodal_tokens for counts in cold] == [{"audio": 38}, {"audio": 10 + 38, "image": 60}]
    assert sum(counts.encoded_tokens for counts in cold) == 10 + 38 + 60
    assert all(hit.cached_tokens > 38 and not hit.encoded_tokens for hit in await check("Listen. "))
    assert not any(hit.encoded_tokens for hit in await check("Now, another opening: "))
    await served.kill_the_engine()
    await check("Listen. ")


async def test_a_long_sound_is_heard_whole_in_windows_unless_it_is_cut_on_request(served, oracle):
    wave = melody(31)
    whole = await agrees(served, ask(wave, "?"), answer(oracle, *np.split(wave, [30 * RATE]), "?"))
    options = {"audio_kwargs": {"truncation": True}}
    cut = await agrees(served, ask(wave, "?"), answer(oracle, wave, "?"), mm_processor_kwargs=options)
    assert (whole.encoded_tokens, cut.multimodal_tokens, cut.encoded_tokens) == (775, {"audio": 750}, 0)


async def test_a_clip_s_sound_follows_its_frames_by_default(served, oracle):
    messages = ask(OTHER, video(CLIP), "What happens?", OTHER)
    expected = answer(oracle, OTHER, video(None), WAVE, "What happens?", OTHER, clip=CLIP)
    counts = await agrees(served, messages, expected, cache_salt="clip")
    assert counts.multimodal_tokens == {"video": FRAME_ROWS, "audio": 10 + 38 + 10}
    assert await served.count(messages) == len(expected.prompt)
    assert details(await served.chat(ask(WAVE), 1, cache_salt="clip")).encoded_tokens == 0


async def test_a_clip_is_only_seen_if_it_has_no_sound_or_its_sound_is_turned_off(served, oracle):
    expected, off = answer(oracle, video(None), "?", clip=MUTE), {"load_audio_from_video": False}
    await agrees(served, ask(video(MUTE), "?"), expected)
    await agrees(served, ask(video(with_sound(MUTE, WAVE[:100])), "?"), expected)
    await agrees(served, ask(video(CLIP, mm_processor_kwargs=off), "?"), expected)
    for options in (off, {"videos_kwargs": off}):
        await agrees(served, ask(video(CLIP), "?"), expected, mm_processor_kwargs=options)
    frames = [noise(seed, 96, 64) for seed in range(2)]
    expected = oracle.chat([user(video(None), "?")], 6, True, **listed(frames))
    await agrees(served, ask(video(frames), "?"), expected)
    animation = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])
    assert details(await served.chat(ask(video(animation)), 1)).multimodal_tokens == {"video": FRAME_ROWS}


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "libopus"), ("mpegts", "mp2")])
async def test_the_sound_of_a_usual_file_is_heard_even_if_it_is_silence(served, container, codec):
    clip = with_sound(MUTE, np.zeros(48_000, np.float32), 48_000, container, codec)
    counts = details(await served.chat(ask(video(clip)), 1)).multimodal_tokens
    assert (counts["video"], 25 <= counts["audio"] <= 26) == (FRAME_ROWS, True)  # a codec pads its last frame


async def test_a_clip_with_too_much_sound_is_refused_with_the_ways_out(served):
    messages = ask(video(with_sound(MUTE, np.zeros(601 * 8000, np.float32), 8000, "matroska", "flac")))
    reply = await served.post(messages)
    assert (reply.status_code, "video_url has more than the 600 s of sound" in reply.text) == (400, True)
    ways = {"load_audio_from_video": False}, {"audio_kwargs": {"truncation": True}}
    assert all(next(iter(way)) in reply.text for way in ways)
    seen, cut = [await served.count(messages, mm_processor_kwargs=way) for way in ways]
    assert cut - seen == 1 + 750 + 1


async def test_a_clip_is_only_seen_where_the_server_takes_no_sound(tiny):
    async with serving(tiny("gemma4"), mm_processor_kwargs=SMALL, limit_mm_per_prompt={"audio": 0}) as server:
        assert details(await server.chat(ask(video(CLIP)), 1)).multimodal_tokens == {"video": FRAME_ROWS}


async def test_a_checkpoint_without_an_audio_tower_refuses_sound_and_sees_a_clip(tiny):
    async with serving(tiny("gemma4_moe"), mm_processor_kwargs=SMALL) as server:
        reply = await server.post(ask(WAVE))
        assert (reply.status_code, "reads only text, images and video" in reply.text) == (400, True)
        assert details(await server.chat(ask(video(CLIP)), 1)).multimodal_tokens == {"video": FRAME_ROWS}


@pytest.mark.long
def test_python_hears_a_clip_under_its_one_placeholder(tiny, oracle):
    inputs = oracle.processor(
        text="<|video|><|audio|>?", audio=[WAVE], return_tensors="pt", **sampled(CLIP, num_frames=2)
    )
    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with LLM(tiny("gemma4"), dtype="float32", mm_processor_kwargs=SMALL) as llm:
        (output,) = llm.generate({"prompt": "<|video|>?", "multi_modal_data": {"video": CLIP}}, greedy)
        assert output.outputs[0].token_ids == oracle.generate(inputs, 5, True).tokens
        with pytest.raises(ValueError, match="needs a text prompt with its placeholder"):
            llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"audio": WAVE}}, greedy)
