"""The audio routes with whisper-tiny's real weights, against transformers."""

import asyncio
import math
import re
import zlib
from itertools import pairwise

import numpy as np
import openai
import pytest
import torch
import transformers

from foveal import LLM, SamplingParams
from foveal.models.download import find_model
from tests.support.checkpoints import WHISPER
from tests.support.pictures import data_url, encoded, noise, user
from tests.support.protocols import TRANSCRIPTIONS, reuse
from tests.support.servers import serving
from tests.support.sounds import RATE, melody, recording
from tests.support.speech import spoken

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please send the letter to my office tomorrow morning.",
    "We walked along the river until the sun went down.",
    "My brother keeps a small boat in the harbor.",
]
START, MIDDLE, END = (
    "Good morning and welcome to the garden.",
    "The elephant is in the kitchen.",
    "Thank you for listening, and good night.",
)
BACKWARDS = "Please call me back tomorrow morning about the new contract."  # reversed, it is no English


def words(text):
    return re.findall("[a-z]+", text.lower())


class Listener:
    """transformers' own Whisper."""

    def __init__(self):
        self.processor = transformers.WhisperProcessor.from_pretrained(find_model(WHISPER))
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(find_model(WHISPER))

    def features(self, samples):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        return self.processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features

    def hear(self, samples, **options):
        tokens = self.model.generate(self.features(samples), **options)[0]
        return self.processor.decode(tokens, skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def listener():
    return Listener()


@pytest.fixture(scope="module")
def two_minutes():
    """Every sentence is spoken once and then reused. The pauses differ, so no two windows are alike."""
    half = [SENTENCES[(n + n // 4) % 4] for n in range(14)]
    said = [START, *half, MIDDLE, *half[::-1], END]
    samples = np.concatenate([np.pad(spoken(text), (0, 800 * n)) for n, text in enumerate(said)])
    assert len(samples) > 120 * RATE
    return samples


async def transcribe(server, data, extra_body=None, **fields):
    return await server.strict.audio.transcriptions.create(
        model="model", file=("a", data), extra_body=extra_body, **fields
    )


async def test_the_text_is_that_of_transformers_alone_and_in_a_batch(whisper, listener):
    expected = [listener.hear(spoken(text)) for text in SENTENCES]
    assert list(map(words, expected)) == list(map(words, SENTENCES))
    files = [recording(spoken(text)) for text in SENTENCES]
    assert (await transcribe(whisper, files[0])).text == expected[0]
    replies = await asyncio.gather(*(transcribe(whisper, file) for file in files))
    assert [reply.text for reply in replies] == expected


@pytest.mark.parametrize(("container", "codec", "rate"), [("ipod", "aac", 44100), ("webm", "libopus", 48000)])
async def test_stereo_files_give_the_same_words(whisper, container, codec, rate):
    """The first half is in one channel and the second in the other."""
    first, second = (spoken(text, rate) for text in SENTENCES[:2])
    channels = [np.pad(first, (0, len(second))), np.pad(second, (len(first), 0))]
    reply = await transcribe(whisper, recording(channels, rate, container, codec))
    assert words(reply.text) == words(" ".join(SENTENCES[:2]))


async def test_a_language_a_task_and_a_prompt_steer_it_as_they_do_transformers(whisper, listener):
    samples, hint = spoken(SENTENCES[3]), "MY BROTHER SHOUTS."
    data, plain = recording(samples), listener.hear(samples)
    hinted = listener.hear(samples, prompt_ids=listener.processor.get_prompt_ids(hint, return_tensors="pt"))
    french = listener.hear(samples, language="fr", max_new_tokens=16)
    assert plain not in (hinted, french)
    assert (await transcribe(whisper, data, prompt=hint)).text == hinted
    for name in ("fr", "French", "fr-CA"):
        assert (await transcribe(whisper, data, {"max_tokens": 16}, language=name)).text == french
    translated = await whisper.strict.audio.translations.create(
        model="model", file=data, extra_body={"language": "fr"}
    )
    assert translated.text == listener.hear(samples, language="fr", task="translate")


async def test_the_language_is_the_one_that_transformers_detects(whisper, listener):
    found = set()
    for samples in (spoken(SENTENCES[0]), spoken(BACKWARDS)[::-1].copy()):
        token = listener.processor.decode(listener.model.detect_language(listener.features(samples)))
        reply = await transcribe(
            whisper, recording(samples), {"max_tokens": 2}, response_format="verbose_json"
        )
        assert reply.language == transformers.models.whisper.tokenization_whisper.LANGUAGES[token[2:-2]]
        found.add(reply.language)
    assert len(found) > 1


async def test_segments_and_their_times_are_those_of_transformers(whisper, listener):
    samples = np.concatenate([np.pad(spoken(text), (0, RATE)) for text in SENTENCES])
    features, data = listener.features(samples), recording(samples)
    (expected,) = listener.model.generate(features, return_timestamps=True, return_segments=True)["segments"]
    reply = await transcribe(whisper, data, response_format="verbose_json")
    assert len(expected) > 1
    assert [segment.tokens for segment in reply.segments] == [
        segment["tokens"].tolist() for segment in expected
    ]
    assert [(segment.start, segment.end) for segment in reply.segments] == [
        pytest.approx((float(segment["start"]), float(segment["end"]))) for segment in expected
    ]
    assert (reply.duration, reply.language) == (len(samples) / RATE, "english")
    with torch.no_grad():
        logits = listener.model(features, decoder_input_ids=torch.tensor([[50258]])).logits[0, 0]
    assert math.log(reply.segments[0].no_speech_prob) == pytest.approx(
        float(logits.log_softmax(0)[50362]), abs=1e-3
    )

    clock = [f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}" for segment in reply.segments]
    cues = list(zip(clock, (segment.text.strip() for segment in reply.segments), strict=True))
    assert await transcribe(whisper, data, response_format="vtt") == "WEBVTT\n\n" + "".join(
        f"{times}\n{text}\n\n" for times, text in cues
    )
    assert await transcribe(whisper, data, response_format="srt") == "".join(
        f"{n}\n{times.replace('.', ',')}\n{text}\n\n" for n, (times, text) in enumerate(cues, 1)
    )
    assert await transcribe(whisper, data, response_format="text") == listener.hear(samples) + "\n"
    translated = await whisper.strict.audio.translations.create(
        model="model", file=data, response_format="verbose_json"
    )
    assert words(translated.segments[0].text)[:9] == words(SENTENCES[0])


async def test_a_stream_adds_up_to_the_text_in_openai_s_fields_and_in_vllm_s(whisper):
    data = recording(spoken(SENTENCES[1]))
    *deltas, done = [event async for event in await transcribe(whisper, data, {"colour": 1}, stream=True)]
    assert len(deltas) > 5
    assert "".join(event.delta for event in deltas) == done.text == (await transcribe(whisper, data)).text
    assert "".join(event.choices[0]["delta"]["content"] for event in [*deltas, done]) == done.text
    assert deltas[0].warnings == ["unknown field 'colour' was ignored"]


async def test_two_minutes_keep_their_start_middle_and_end_and_outlive_the_engine(
    whisper, listener, two_minutes
):
    data = recording(two_minutes)
    reply = await transcribe(whisper, data, response_format="verbose_json")
    assert reply.text == listener.hear(two_minutes, return_timestamps=True)
    assert re.fullmatch(
        ".{500,}".join(" ".join(words(sentence)) for sentence in (START, MIDDLE, END)),
        " ".join(words(reply.text)),
    )
    assert all(segment.start < segment.end <= later.start for segment, later in pairwise(reply.segments))
    silence = np.argmax(two_minutes[::-1] != 0) / RATE
    assert reply.segments[-1].end == pytest.approx(reply.duration - silence, abs=1)
    text = ""
    async for event in await transcribe(whisper, data, stream=True):
        if not text:
            await whisper.kill_the_engine()
        text += getattr(event, "delta", "")
    assert text == event.text == reply.text
    assert (
        0
        < event.usage.prompt_tokens_details["encoded_tokens"]
        < reply.usage.prompt_tokens_details["encoded_tokens"]
    )


async def test_a_window_is_encoded_once_for_a_tenant_and_a_uuid_names_the_file(whisper):
    data, form = recording(spoken(SENTENCES[2])), {"uuid": "walk", "cache_salt": "1"}
    first = await whisper.http.post(TRANSCRIPTIONS, files={"file": data}, data=form)
    named = await whisper.http.post(TRANSCRIPTIONS, json=form | {"response_format": "verbose_json"})
    by_url = await whisper.http.post("/invocations", json={"file_url": data_url(data), "cache_salt": "1"})
    other = await whisper.http.post("/invocations", files={"file": data}, data={"cache_salt": "2"})
    assert [reuse(reply)["encoded_tokens"] for reply in (first, named, by_url, other)] == [1500, 0, 0, 1500]
    assert {tuple(words(reply.json()["text"])) for reply in (first, named, by_url, other)} == {
        tuple(words(SENTENCES[2]))
    }
    raw = await whisper.http.post("/invocations", content=data, headers={"content-type": "audio/wav"})
    assert raw.json()["text"] == first.json()["text"]
    miss = await whisper.http.post(TRANSCRIPTIONS, json=form | {"cache_salt": "2"})
    assert miss.json()["error"]["type"] == "media_cache_miss"


async def test_two_sounds_behind_one_long_prompt_share_no_block(whisper):
    hint = "A list of things that were said, one after another, on a long and rainy afternoon in the country."
    cached = []
    for text in (SENTENCES[0], SENTENCES[2], SENTENCES[0]):
        reply = await transcribe(whisper, recording(spoken(text)), prompt=hint)
        assert words(reply.text) == words(text)
        cached.append(reply.usage.prompt_tokens_details["cached_tokens"])
    assert cached == [0, 0, 16]


async def test_tiny_caches_change_no_text():
    async with serving(
        find_model(WHISPER), encoder_cache_mb=0, kv_cache_mb=0.6, max_num_batched_tokens=3000
    ) as server:
        files = [recording(spoken(text)) for text in SENTENCES]
        hint = {"prompt": "Here are some more words to fill a block.", "language": "en"}
        alone = [(await transcribe(server, file, **hint)).text for file in files]
        together = await asyncio.gather(*(transcribe(server, file, **hint) for file in files))
        assert [reply.text for reply in together] == alone
        assert list(map(words, alone)) == list(map(words, SENTENCES))
        await server.audit()


def test_llm_takes_whisper_s_own_prompt_and_its_scores_are_those_of_transformers(listener):
    samples, prompt = spoken(SENTENCES[0]), "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    with LLM(WHISPER, dtype="float32") as llm:
        given = {"prompt": prompt, "multi_modal_data": {"audio": (samples, RATE)}}
        (output,) = llm.generate(
            given, SamplingParams(temperature=0, max_tokens=30, logprobs=20), use_tqdm=False
        )
    (answer,) = output.outputs
    assert words(answer.text) == words(SENTENCES[0])
    tokens = torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])
    with torch.no_grad():
        logits = listener.model(listener.features(samples), decoder_input_ids=tokens).logits[0, 3:]
    ours = torch.tensor([[top.logprob for top in step.values()] for step in answer.logprobs])
    torch.testing.assert_close(ours, logits.log_softmax(1).topk(20).values, atol=1e-4, rtol=0)


MISTAKES = {
    "language": ({"language": "elvish"}, "language", "must be one of af"),
    "format": ({"response_format": "docx"}, "response_format", "docx.*json, text"),
    "words": ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
    "streamed subtitles": ({"stream": True, "response_format": "srt"}, "stream", "json or text"),
    "temperature": ({"temperature": -1, "stream": True}, "temperature", "from 0"),
    "limit": ({"extra_body": {"max_completion_tokens": 0}}, "max_completion_tokens", "at least 1"),
    "rate": (
        {"extra_body": {"mm_processor_kwargs": {"sampling_rate": 8000}}},
        "mm_processor_kwargs.sampling_rate",
        "16000",
    ),
    "picture": ({"data": encoded(noise(0))}, "file", "is an image"),
    "empty": ({"data": b""}, "file", "is empty"),
    "not numbers": ({"data": recording(np.full(800, np.nan)), "stream": True}, "file", "not numbers"),
}


@pytest.mark.parametrize("name", MISTAKES)
async def test_a_mistake_is_named(whisper, name):
    fields, param, cause = MISTAKES[name]
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        await transcribe(whisper, **{"data": recording(melody())} | fields)
    assert refusal.value.param == param


async def test_each_kind_of_model_names_the_route_that_it_takes(whisper, server):
    for route, body in [
        ("/v1/chat/completions", {"messages": [user("a")]}),
        ("/v1/completions", {"prompt": "a"}),
    ]:
        assert TRANSCRIPTIONS in (await whisper.http.post(route, json=body)).json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="needs a Whisper model"):
        await transcribe(server, recording(melody()))


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * RATE).astype(np.float32)


@pytest.mark.parametrize("level", [0, 0.003])
async def test_silence_has_no_text(whisper, level):
    data = recording(hiss(10, level))
    assert (await transcribe(whisper, data)).text == ""
    assert (await transcribe(whisper, data, response_format="verbose_json")).segments == []
    assert [event.type async for event in await transcribe(whisper, data, stream=True)] == [
        "transcript.text.done"
    ]


@pytest.mark.parametrize(("pause", "level"), [(60, 0), (9, 0.003)])
async def test_what_follows_a_pause_has_its_true_time(whisper, pause, level):
    first, second = (spoken(text) for text in SENTENCES[:2])
    samples = np.concatenate([first, hiss(pause, level), second])
    segments = (await transcribe(whisper, recording(samples), response_format="verbose_json")).segments
    assert [words(segment.text) for segment in segments] == [words(text) for text in SENTENCES[:2]]
    expected = np.cumsum([0, len(first), pause * RATE, len(second)]) / RATE
    assert [time for segment in segments for time in (segment.start, segment.end)] == pytest.approx(
        expected, abs=0.8
    )


async def test_very_quiet_speech_is_no_silence(whisper):
    assert words((await transcribe(whisper, recording(spoken(SENTENCES[0]) / 100))).text) == words(
        SENTENCES[0]
    )


async def test_a_window_that_loops_is_tried_again(whisper, listener):
    samples = spoken(SENTENCES[2])  # taken for Welsh, it loops
    looped = listener.hear(samples, language="cy", max_new_tokens=80).encode()
    assert len(looped) > 2.4 * len(zlib.compress(looped))
    texts = [
        (await transcribe(whisper, recording(samples), {"max_tokens": 80}, language="cy")).text.encode()
        for _ in range(2)
    ]
    assert 0 < len(texts[0]) <= 2.4 * len(zlib.compress(texts[0]))
    assert texts[0] == texts[1]


async def timed_words(server, samples):
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    return await transcribe(server, recording(samples), **fields)


@pytest.mark.parametrize("text", [SENTENCES[1], f"{SENTENCES[0]} {START}"])
async def test_words_have_the_times_of_transformers(whisper, listener, text):
    samples = spoken(text)[: len(spoken(text)) // 320 * 320]
    features = listener.processor(
        samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
    )
    out = listener.model.generate(
        **features, return_timestamps=True, return_token_timestamps=True, return_segments=True
    )
    listener.model.set_attn_implementation("sdpa")
    heard = [{"tokens": out["sequences"], "token_timestamps": out["token_timestamps"]}]
    _, found = listener.processor.tokenizer._decode_asr(
        heard, return_timestamps="word", return_language=False, time_precision=0.02
    )
    reply = await timed_words(whisper, samples)
    assert len(reply.words) == len(text.split())
    assert [(w.word, w.start, w.end) for w in reply.words] == [
        (c["text"].strip(), *c["timestamp"]) for c in found["chunks"]
    ]


async def test_words_after_a_pause_and_in_later_windows_have_their_true_times(whisper):
    first, last = spoken(START), spoken(MIDDLE)
    reply = await timed_words(whisper, np.concatenate([first, np.zeros(40 * RATE, np.float32), last]))
    assert " ".join(word.word for word in reply.words) == reply.text
    alone, offset = (await timed_words(whisper, last)).words, 40 + len(first) / RATE
    assert [word.end - offset for word in reply.words[-len(alone) : -1]] == pytest.approx(
        [w.end for w in alone[:-1]], abs=0.15
    )
    assert all(a.start <= a.end <= b.start for a, b in pairwise(reply.words))
    assert reply.words[len(START.split()) - 1].end <= len(first) / RATE + 0.5


async def test_openai_s_names_of_models_are_taken(whisper):
    reply = await whisper.strict.audio.transcriptions.create(model="whisper-1", file=recording(spoken(START)))
    assert words(reply.text) == words(START)
