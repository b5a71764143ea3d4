"""A live transcription: appended sound in, and text out at each pause."""

import asyncio
from collections import deque
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, NoReturn

import pybase64
from msgspec import Meta
from msgspec.structs import replace

from foveal.errors import EngineError, RequestError, bad_request
from foveal.media.item import MediaPart
from foveal.media.sources.objects import Samples
from foveal.media.sources.samples import SAMPLE_FORMATS
from foveal.models.families.whisper import Whisper
from foveal.pipeline.speech.transcriber import Transcriber, Transcription, stated_language
from foveal.pipeline.speech.utterances import Began, Ended, Rule, Utterances
from foveal.server.exchange import adapter_named
from foveal.server.openai.audio import token_usage
from foveal.server.reading.fields import Fields, Reader, Unsupported
from foveal.server.realtime.link import ClientEvent, CodedError, Link
from foveal.server.writing import Json, new_id

_EVENT = "conversation.item.input_audio_transcription"
_INPUT = "session.audio.input"
_MOST_SECONDS = 3600  # that wait, as for a file
_LEAST_SECONDS = 0.1
_TELEPHONE_RATE = 8000
_Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]


class _Update(Fields, frozen=True):
    session: dict[str, Any]


class _Session(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"include": ([],)}

    type: Literal["transcription", "realtime"] = "transcription"
    audio: dict[str, Any] | None = None
    cache_salt: str | None = None


class _Audio(Fields, frozen=True):
    input: dict[str, Any] | None = None


class _Input(Fields, frozen=True):
    ignored = frozenset({"noise_reduction"})

    format: dict[str, Any] | None = None
    transcription: dict[str, Any] | None = None
    turn_detection: dict[str, Any] | None = None


class _Format(Fields, frozen=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Meta(ge=8000, le=48_000)] = 24_000


class _Words(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"keywords": ([],), "languages": ([],)}
    ignored = frozenset({"delay"})

    model: str | None = None
    language: str | None = None
    prompt: str = ""


class _Turns(Fields, frozen=True):
    ignored = frozenset({"create_response", "idle_timeout_ms", "interrupt_response"})

    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: _Milliseconds = 300
    silence_duration_ms: _Milliseconds = 500


class _Append(Fields, frozen=True):
    audio: str


class _Settings(NamedTuple):
    format: _Format = _Format()
    words: _Words = _Words()
    turns: _Turns | None = _Turns()
    cache_salt: str | None = None

    @property
    def rate(self) -> int:
        return self.format.rate if self.format.type == "audio/pcm" else _TELEPHONE_RATE

    @property
    def rule(self) -> Rule | None:
        if (turns := self.turns) is None:
            return None
        return Rule(turns.threshold, turns.prefix_padding_ms / 1000, turns.silence_duration_ms / 1000)


class _Utterance(NamedTuple):
    id: str
    sound: Samples
    settings: _Settings


class TranscriptionSession:
    def __init__(self, link: Link, whisper: Whisper) -> None:
        self._link, self._whisper, self._id, self._settings = link, whisper, new_id("sess_"), _Settings()
        self._buffer = Utterances(self._settings.rate, self._settings.rule)
        self._odd_byte = b""  # a chunk may end inside a sample
        self._item_id, self._previous_id = new_id("item_"), ""
        self._waiting: deque[_Utterance] = deque()
        self._waiting_samples = 0
        self._has_work = asyncio.Event()
        self.handlers = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
        }

    def describe(self) -> Json:
        form, words, turns, _ = self._settings
        shown = form if form.type == "audio/pcm" else {"type": form.type}
        given = {
            "format": shown,
            "transcription": replace(words, model=self._link.names[0]),
            "turn_detection": turns,
        }
        names = {"id": self._id, "object": "realtime.transcription_session", "type": "transcription"}
        return {**names, "audio": {"input": given}}

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._waiting:
                await self._transcribe(self._waiting[0])
                self._waiting_samples -= len(self._waiting.popleft().sound.values)
                self._hold()
                await self._link.drain()

    async def _update(self, event: ClientEvent) -> None:
        settings = _updated(event.reader, self._settings, event.reader.read(_Update, event.fields).session)
        adapter_named(self._link.pipeline, self._link.names, settings.words.model)
        stated_language(self._whisper, settings.words.language, f"{_INPUT}.transcription.language")
        if settings.format != self._settings.format:
            if self._buffer.is_speaking or (self._buffer.held and not self._buffer.rule):
                raise bad_request(
                    f"{_INPUT}.format", "cannot change while sound waits; commit or clear it first"
                )
            self._buffer, self._odd_byte = Utterances(settings.rate, None, self._buffer.seconds), b""
        self._settings, self._buffer.rule = settings, settings.rule
        self._link.emit("session.updated", session=self.describe(), warnings=event.reader.warnings)

    async def _append(self, event: ClientEvent) -> None:
        text = event.reader.read(_Append, event.fields).audio
        try:
            data = self._odd_byte + await self._link.run(len(text), pybase64.b64decode, text, None, True)
        except ValueError as error:
            raise bad_request("audio", f"is not base64: {error}") from error
        width, decode = SAMPLE_FORMATS[self._settings.format.type]
        count, rest = divmod(len(data), width)
        if self._waiting_samples + self._buffer.held + count > _MOST_SECONDS * self._buffer.rate:
            raise bad_request(
                "audio", f"would make more than {_MOST_SECONDS} s wait; commit it, or send it later"
            )
        self._hold(count)
        self._odd_byte = data[len(data) - rest :]
        for change in await self._link.run(
            len(data), lambda: self._buffer.add(decode(data[: count * width]))
        ):
            place, milliseconds = {"item_id": self._item_id}, round(change.seconds * 1000)
            if isinstance(change, Began):
                self._link.emit("input_audio_buffer.speech_started", **place, audio_start_ms=milliseconds)
            else:
                self._link.emit("input_audio_buffer.speech_stopped", **place, audio_end_ms=milliseconds)
                self._queue(change)
        self._hold()

    async def _commit(self, event: ClientEvent) -> None:
        if self._buffer.held < _LEAST_SECONDS * self._buffer.rate:
            problem = f"the buffer has less than {_LEAST_SECONDS} s of sound, so there is nothing to commit"
            raise CodedError(problem, "input_audio_buffer_commit_empty")
        self._queue(self._buffer.take())

    async def _clear(self, event: ClientEvent) -> None:
        self._buffer.take()
        self._odd_byte, self._item_id = b"", new_id("item_")
        self._hold()
        self._link.emit("input_audio_buffer.cleared")

    def _hold(self, more: int = 0) -> None:
        self._link.hold(4 * (self._waiting_samples + self._buffer.held + more))

    def _queue(self, ended: Ended) -> None:
        item_id, previous = self._item_id, self._previous_id or None
        self._item_id, self._previous_id = new_id("item_"), item_id
        self._link.emit("input_audio_buffer.committed", item_id=item_id, previous_item_id=previous)
        item = {"id": item_id, "object": "realtime.item", "type": "message", "status": "completed"}
        for change in "added", "done":
            shown = {**item, "role": "user", "content": [{"type": "input_audio"}]}
            self._link.emit(f"conversation.item.{change}", item=shown, previous_item_id=previous)
        self._waiting.append(_Utterance(item_id, Samples(ended.samples, self._buffer.rate), self._settings))
        self._waiting_samples += len(ended.samples)
        self._has_work.set()

    async def _transcribe(self, utterance: _Utterance) -> None:
        link, pipeline, settings = self._link, self._link.pipeline, utterance.settings
        place = {"item_id": utterance.id, "content_index": 0}

        async def add(text: str) -> None:
            if text:
                link.emit(f"{_EVENT}.delta", **place, delta=text)

        job = Transcription(
            sound=pipeline.options.settle(MediaPart("audio", utterance.sound, "audio", None), []),
            task="transcribe",
            language=settings.words.language,
            hint=settings.words.prompt,
            params=replace(pipeline.checkpoint.sampling, temperature=0),
            cache_salt=settings.cache_salt,
            timed=False,
            scored=False,
            with_words=False,
        )
        try:
            with link.request(utterance.id) as reservation:
                transcript = await Transcriber(pipeline, self._whisper, reservation, job, add).run()
        except (RequestError, EngineError) as error:
            link.emit(
                f"{_EVENT}.failed",
                **place,
                error={"type": error.type, "message": str(error), "param": error.param},
            )
        else:
            link.emit(
                f"{_EVENT}.completed", **place, transcript=transcript.text, usage=token_usage(transcript)
            )


def _updated(reader: Reader, settings: _Settings, given: Json) -> _Settings:
    """A field that is left out stays as it was, and `turn_detection: null` leaves the turns to the client."""
    session = reader.read(_Session, given, "session")
    stated = reader.read(_Audio, session.audio or {}, "session.audio").input or {}
    fields = reader.read(_Input, stated, _INPUT)
    if fields.format is not None:
        settings = settings._replace(format=reader.read(_Format, fields.format, f"{_INPUT}.format"))
    if fields.transcription is not None:
        settings = settings._replace(
            words=reader.read(_Words, fields.transcription, f"{_INPUT}.transcription")
        )
    if "turn_detection" in stated:
        turns = fields.turn_detection
        settings = settings._replace(
            turns=None if turns is None else reader.read(_Turns, turns, f"{_INPUT}.turn_detection")
        )
    return settings._replace(cache_salt=session.cache_salt) if "cache_salt" in given else settings
