"""`start` and `end` take a range of a clip, and its frames keep their times."""

import pytest
from transformers.video_utils import VideoMetadata

from tests.support.checkpoints import ROWS
from tests.support.clips import every_frame, film, moving, video, with_sound
from tests.support.oracle import Oracle, listed
from tests.support.pictures import noise, user
from tests.support.servers import agrees, details, serving
from tests.support.sounds import RATE, melody, sound

CLIP = film(moving(40), rate=2)
ALL = {"do_sample_frames": False}


def frames_of(data, numbers, rate, duration):
    frames = every_frame(data)
    return listed([frames[number] for number in numbers], rate, list(numbers), duration)


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        (ALL | {"start": 8, "end": 10}, range(16, 20)),
        (ALL | {"start": 8.2, "end": 9.1}, range(16, 19)),
        (ALL | {"start": 18}, range(36, 40)),
        (ALL | {"end": 1.5}, range(3)),
        (ALL | {"start": 19.9, "end": 500}, [39]),
    ],
    ids=str,
)
async def test_a_range_of_a_file_equals_transformers_on_its_frames(server, oracle, options, numbers):
    messages = [user(video(CLIP), "What happens?")]
    expected = oracle.chat(messages, 4, True, **frames_of(CLIP, numbers, 2, 20))
    await agrees(server, messages, expected, mm_processor_kwargs=options)
    assert await server.count(messages, mm_processor_kwargs=options) == len(expected.prompt)


async def test_a_range_is_sampled_as_a_clip_of_its_length_would_be(server, oracle):
    chosen = oracle.processor.video_processor.sample_frames(VideoMetadata(17, 2, duration=8.5), num_frames=3)
    messages = [user(video(CLIP), "What happens?")]
    expected = oracle.chat(messages, 4, True, **frames_of(CLIP, [10 + int(n) for n in chosen], 2, 20))
    await agrees(server, messages, expected, mm_processor_kwargs={"start": 5, "end": 13.5, "num_frames": 3})


async def test_a_range_of_a_list_and_qwen_s_spelling(server, oracle):
    frames = [noise(seed) for seed in range(8)]
    expected = oracle.chat([user(video(None))], 4, True, **listed(frames[2:5], 2, [2, 3, 4], 4))
    await agrees(
        server, [user(video(frames))], expected, mm_processor_kwargs={"fps": 2, "start": 1, "end": 2.5}
    )
    part = {"type": "video", "video": video(CLIP)["video_url"]["url"], "video_start": 8, "video_end": 10}
    expected = oracle.chat([user(video(None))], 4, True, **frames_of(CLIP, range(16, 20), 2, 20))
    await agrees(server, [user(part)], expected, mm_processor_kwargs=ALL)


async def test_ranges_that_overlap_share_their_frames(server):
    async def encoded(start, end):
        options = ALL | {"start": start, "end": end}
        reply = await server.chat([user(video(CLIP))], 1, mm_processor_kwargs=options, cache_salt="overlap")
        return details(reply).encoded_tokens // ROWS

    assert [await encoded(2, 5), await encoded(3, 6)] == [6, 2]


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"start": 20}, "start", "lasts 20 s"),
        ({"start": 3, "end": 3}, "end", "after the start"),
        ({"start": -1}, "start", "number of seconds"),
        ({"end": "0:10"}, "end", "number of seconds"),
    ],
)
async def test_a_range_without_frames_is_refused(server, options, field, cause):
    error = (await server.post([user(video(CLIP))], mm_processor_kwargs=options)).json()["error"]
    assert (error["param"], cause in error["message"]) == (f"mm_processor_kwargs.{field}", True)


async def test_the_sound_is_cut_with_the_frames(tiny):
    mute, wave = film(moving(8, 96, 64), rate=2), melody(4)
    options = {"max_soft_tokens": 70, "start": 1, "end": 2, **ALL}
    theirs = {"audio": [wave[RATE : 2 * RATE]], **frames_of(mute, [2, 3], 2, 4)}
    expected = Oracle(tiny("gemma4")).chat(
        [user(video(None), sound(None))], 4, True, max_soft_tokens=70, **theirs
    )
    async with serving(tiny("gemma4")) as server:
        await agrees(server, [user(video(with_sound(mute, wave)))], expected, mm_processor_kwargs=options)
