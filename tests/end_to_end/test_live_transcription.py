"""Live transcription with whisper-tiny's real weights, through the `openai` SDK."""

import base64
import re

import av
import numpy as np
import pytest

from foveal.media.sources.samples import SAMPLE_FORMATS
from foveal.pipeline.speech.utterances import Ended, Rule, Utterances
from tests.support.live import connected
from tests.support.sounds import recording
from tests.support.speech import spoken

FIRST, SECOND = "The quick brown fox jumps over the lazy dog.", "My brother keeps a small boat in the harbor."
RATE = 24_000
DONE = "conversation.item.input_audio_transcription.completed"


def words(text):
    return re.findall("[a-z]+", text.lower())


def in_a_room(*pieces, rate=RATE):
    """Sentences, and pauses in seconds, over a hiss."""
    samples = np.concatenate(
        [spoken(p, rate) if isinstance(p, str) else np.zeros(int(p * rate)) for p in pieces]
    )
    return (samples + np.random.default_rng(0).normal(0, 0.003, len(samples))).astype(np.float32)


def pcm(samples):
    return (samples * 2**15).astype("<i2").tobytes()


def session(**fields):
    return {"type": "transcription", "audio": {"input": fields}}


async def append(live, data, size=4801):
    """An odd size ends each chunk inside a sample."""
    for start in range(0, len(data), size):
        await live.connection.input_audio_buffer.append(
            audio=base64.b64encode(data[start : start + size]).decode()
        )


async def test_text_comes_at_each_pause_and_through_an_engine_kill(whisper):
    async with connected(whisper, session(transcription={"language": "en"})) as live:
        await append(live, pcm(in_a_room(2, FIRST, 1)))
        first = await live.until(DONE)
        await append(live, pcm(in_a_room(SECOND, 1)))
        await live.until("input_audio_buffer.committed")
        await whisper.kill_the_engine()
        second = await live.until(DONE)
    assert [words(first.transcript), words(second.transcript)] == [words(FIRST), words(SECOND)]
    began, deltas = (
        live.seen("input_audio_buffer.speech_started"),
        live.seen(DONE.replace("completed", "delta")),
    )
    assert [event.item_id for event in began] == [first.item_id, second.item_id]
    assert 1800 <= began[0].audio_start_ms <= 2250
    assert "".join(event.delta for event in deltas if event.item_id == second.item_id) == second.transcript


async def test_a_committed_buffer_is_transcribed_as_its_file_would_be(whisper):
    data = pcm(in_a_room(FIRST, 1, SECOND))
    async with connected(whisper, session(turn_detection=None)) as live:
        await append(live, pcm(in_a_room(SECOND)))
        await live.connection.input_audio_buffer.clear()
        assert (
            await live.refusal({"type": "input_audio_buffer.commit"})
        ).code == "input_audio_buffer_commit_empty"
        await append(live, data)
        await live.connection.input_audio_buffer.commit()
        done = await live.until(DONE)
    file = recording((np.frombuffer(data, "<i2") / 2**15).astype(np.float32), RATE)
    whole = await whisper.openai.audio.transcriptions.create(
        model="model", file=("a.wav", file), temperature=0
    )
    assert (done.transcript, words(done.transcript)) == (whole.text, words(FIRST + SECOND))


async def test_a_telephone_s_sound_is_transcribed(whisper):
    async with connected(whisper, session(format={"type": "audio/pcmu"})) as live:
        await append(live, recording(in_a_room(1, SECOND, 1, rate=8000), 8000, "mulaw", "pcm_mulaw"))
        assert words((await live.until(DONE)).transcript)[:3] == words(SECOND)[:3]


@pytest.mark.parametrize(("kind", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_every_g711_code_is_read_as_by_ffmpeg(kind, codec):
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    assert (SAMPLE_FORMATS[kind][1](bytes(range(256))) * 2**15).tolist() == frame.to_ndarray()[0].tolist()


def test_silence_is_not_kept_and_speech_without_a_pause_is_cut_with_nothing_lost():
    utterances = Utterances(RATE, Rule(silence_seconds=2))
    assert (utterances.add(in_a_room(60)), utterances.held < 2 * RATE) == ([], True)
    speech = in_a_room(*[FIRST, SECOND] * 6, 3)
    ends = [change for change in utterances.add(speech) if isinstance(change, Ended)]
    assert [len(end.samples) <= 30 * RATE for end in ends] == [True, True]
    assert speech[RATE // 4 : -3 * RATE].tobytes() in np.concatenate([end.samples for end in ends]).tobytes()


@pytest.mark.parametrize(
    ("event", "param"),
    [
        ({"type": "input_audio_buffer.append", "audio": "no base64!"}, "audio"),
        ({"type": "response.create"}, "type"),
        (session(transcription={"language": "klingon"}), "session.audio.input.transcription.language"),
        (session(format={"type": "audio/mp3"}), "session.audio.input.format.type"),
        (session(turn_detection={"type": "semantic_vad"}), "session.audio.input.turn_detection.type"),
    ],
)
async def test_a_bad_event_is_named(whisper, event, param):
    async with connected(whisper, None) as live:
        event = {"type": "session.update", "session": event} if event["type"] == "transcription" else event
        assert (await live.refusal(event)).param == param
