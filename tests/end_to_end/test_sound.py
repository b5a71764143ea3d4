"""Sound as a chat modality, on a tiny Qwen2-Audio."""

import asyncio

import numpy as np
import pytest

from foveal import LLM, SamplingParams
from tests.support.oracle import Oracle
from tests.support.pictures import noise, turn, user
from tests.support.servers import agrees, details, serving
from tests.support.sounds import RATE, inline_sound, melody, recording, sound

FIRST, SECOND = melody(1.503), melody(0.4, seed=1)


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("qwen2_audio"))


@pytest.fixture(scope="module", params=["auto", "transformers"])
async def served(tiny, request):
    settings = {
        "max_num_batched_tokens": 23,
        "allowed_media_domains": ["127.0.0.1"],
        "model_impl": request.param,
    }
    async with serving(tiny("qwen2_audio"), **settings) as server:
        yield server
        await server.audit()


def case(oracle, *parts, **options):
    waves = [part for part in parts if not isinstance(part, str)]
    messages = [user(*(part if isinstance(part, str) else sound(recording(part)) for part in parts))]
    return messages, oracle.chat(
        messages, 6, True, audio=waves, audio_kwargs={"sampling_rate": RATE} | options
    )


async def test_answers_equal_transformers_batched_chunked_and_after_each_hit(served, oracle):
    def cases(opening):
        return [
            case(oracle, opening, FIRST, "Who is it?"),
            case(oracle, opening, SECOND, " and ", FIRST, "?"),
        ]

    async def check(cases):
        return await asyncio.gather(*(agrees(served, *case) for case in cases))

    cold = await check(cases("Listen. "))
    assert [counts.multimodal_tokens for counts in cold] == [{"audio": 38}, {"audio": 10 + 38}]
    assert sum(counts.encoded_tokens for counts in cold) == 10 + 38
    assert all(
        counts.cached_tokens > 38 and not counts.encoded_tokens for counts in await check(cases("Listen. "))
    )
    assert not any(counts.encoded_tokens for counts in await check(cases("Now, another opening: ")))
    await served.kill_the_engine()
    await check(cases("Listen. "))


async def test_every_way_to_send_a_sound_reaches_one_cache_entry(served, oracle, site):
    wave = melody(1, seed=5)
    data, (_, expected) = recording(wave), case(oracle, wave, "?")
    parts = [
        inline_sound(data, uuid="tune"),
        sound(data),
        sound(site.url("/tune", data)),
        sound(None, uuid="tune"),
    ]
    parts.append({"type": "input_audio", "input_audio": None, "uuid": "tune"})
    reuse = [await agrees(served, [user(part, "?")], expected) for part in parts]
    assert [counts.encoded_tokens for counts in reuse] == [25, 0, 0, 0, 0]
    assert details(await served.chat([user(sound(data))], 1, cache_salt="another")).encoded_tokens == 25
    assert (await served.post([user(sound(None, uuid="none"))])).json()["error"]["type"] == "media_cache_miss"


async def test_audio_kwargs_reach_the_extractor_and_the_key(served, oracle):
    await agrees(served, *case(oracle, FIRST, "?"))
    for options in (
        {"audio_kwargs": {"do_normalize": True}},
        {"do_normalize": True, "truncation": "longest"},
    ):
        await agrees(served, *case(oracle, FIRST, "?", do_normalize=True), mm_processor_kwargs=options)
    cut = {"audio_kwargs": {"truncation": True}}
    reuse = await agrees(served, *case(oracle, melody(31), "?"), mm_processor_kwargs=cut)
    assert reuse.multimodal_tokens == {"audio": 750}


async def test_the_count_equals_the_processor_s_at_every_edge_of_a_row(served, oracle):
    for samples in (321, 480, 481, 960, 961, 1120, 1121, 479_999, 480_000):
        wave = np.zeros(samples, np.float32)
        messages = [turn("system", "Be brief."), user(sound(recording(wave)))]
        expected = oracle.inputs(messages, audio=[wave], sampling_rate=RATE)["input_ids"][0]
        assert await served.count(messages) == len(expected)


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (sound(recording(FIRST)), {"sampling_rate": 8000}, "audio_kwargs.sampling_rate must be 16000"),
        (sound(recording(FIRST)), {"max_length": 1000}, "audio_kwargs.max_length must be 480000"),
        (sound(recording(FIRST)), {"padding": "longest"}, "audio_kwargs.padding must be"),
        (sound(recording(melody(31))), {}, "audio_url is 31 s long, and this model hears 30 s"),
        (sound(recording(FIRST[:320])), {}, "too short for one token"),
        (inline_sound(b"%PDF-1.7"), {}, "content[0].input_audio is a PDF"),
        ({"type": "input_audio", "input_audio": {"data": "!"}}, {}, "input_audio is not valid base64"),
        ({"type": "input_audio", "input_audio": {"format": "wav"}}, {}, "input_audio.data is required"),
        (noise(0), {}, "reads only text and sound"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_the_model_cannot_honour_is_a_400(served, part, options, message):
    reply = await served.post([user(part)], mm_processor_kwargs={"audio_kwargs": options})
    assert (reply.status_code, message in reply.text) == (400, True), reply.text


def test_python_takes_samples_files_and_uuids(tiny, oracle, tmp_path):
    one = "<|audio_bos|><|AUDIO|><|audio_eos|>"
    (tmp_path / "a.wav").write_bytes(recording(FIRST))

    def asking(audio, uuids=None, count=1):
        return {"prompt": one * count, "multi_modal_data": {"audio": audio}, "multi_modal_uuids": uuids}

    def expected(*waves):
        inputs = oracle.processor(
            text=one * len(waves), audio=list(waves), sampling_rate=RATE, return_tensors="pt"
        )
        return oracle.generate(inputs, 5, True).tokens

    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with LLM(tiny("qwen2_audio"), dtype="float32") as llm:
        forms = [(FIRST, RATE), FIRST, [FIRST], FIRST.tolist(), tmp_path / "a.wav", recording(FIRST)]
        prompts = [*(asking(form) for form in forms), asking(FIRST, {"audio": "a"})]
        prompts.append(asking([(SECOND, RATE), None], {"audio": [None, "a"]}, 2))
        answers = [llm.generate(prompt, greedy)[0].outputs[0].token_ids for prompt in prompts]
        assert answers == [expected(FIRST)] * 7 + [expected(SECOND, FIRST)]
        slow = llm.generate(asking((FIRST, RATE // 2)), greedy)[0]
        assert len(slow.prompt_token_ids) == 2 + 75
        for wrong, message in [
            (asking((FIRST, 0)), "must be a rate"),
            (asking(FIRST, count=2), "2 audio placeholders"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.generate(wrong, greedy)
