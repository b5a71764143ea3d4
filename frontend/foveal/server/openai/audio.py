"""`POST /v1/audio/transcriptions` and `POST /v1/audio/translations`."""

import math
import time
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.media.item import MediaPart, check_uuid
from foveal.media.resolver import OptionResolver
from foveal.models.families.whisper import Whisper
from foveal.outputs.generation import PromptTokensDetails
from foveal.pipeline.speech.transcriber import Transcriber, Transcription
from foveal.pipeline.speech.transcript import Segment, Transcript, Word
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Reader, Unsupported
from foveal.server.reading.media_parts import ProcessorOptions
from foveal.server.reading.sampling_fields import ONE_PLAIN_CHOICE, RouteFields
from foveal.server.writing import Json, Reply, new_id
from foveal_shared.sampling import SamplingError

_Granularity = Literal["segment", "word"]


class AudioRequest(RouteFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = ONE_PLAIN_CHOICE | {
        "chunking_strategy": ("auto",),
        "include": ([],),
        "keywords": ([],),
        "known_speaker_names": ([],),
        "known_speaker_references": ([],),
        "languages": ([],),
        "repetition_detection": (),
        "stop": ([],),
        "structured_outputs": (),
        "to_language": ("en",),
    }
    ignored = frozenset({"stream_continuous_usage_stats", "stream_include_usage", "user"})

    file: Any = None
    file_url: str | None = None
    uuid: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: _Granularity | tuple[_Granularity, ...] = ()
    cache_salt: str | None = None
    mm_processor_kwargs: ProcessorOptions = None

    def sound(self, reader: Reader, options: OptionResolver) -> MediaPart:
        if self.file is not None and self.file_url is not None:
            raise bad_request("file_url", "cannot be given together with file")
        if self.file is None and self.file_url is None and self.uuid is None:
            raise bad_request("file", "is required, unless there is a file_url or a uuid")
        if not isinstance(self.file, bytearray | None):
            raise bad_request("file", "must be uploaded in a form; in JSON, give file_url")
        source, param = (self.file, "file") if self.file_url is None else (self.file_url, "file_url")
        levels = options.read(self.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown)
        return options.settle(MediaPart("audio", source, param, None, check_uuid(self.uuid, "uuid")), levels)


class DurationUsage(Struct, tag="duration"):
    seconds: int
    prompt_tokens_details: PromptTokensDetails


class TokenUsage(Struct, tag="tokens"):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class AudioReply(Reply):
    """A transcript. The optional fields come with `verbose_json`."""

    other_media_types = ("text/event-stream", "text/plain", "text/vtt")

    text: str
    usage: DurationUsage
    task: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] | None = None
    words: list[Word] | None = None


class AudioEvent(Reply):
    """An event of a streamed transcript. It has both OpenAI's fields and those of vLLM's chunk."""

    type: str
    id: str
    object: str
    created: int
    model: str
    choices: list[Json]
    delta: str | None = None
    text: str | None = None
    usage: TokenUsage | None = None


async def transcribe(exchange: Exchange, task: str = "transcribe") -> None:
    reader, pipeline = exchange.reader, exchange.pipeline
    body = reader.read(AudioRequest, exchange.body)
    params = body.sampling(reader, replace(pipeline.checkpoint.sampling, temperature=0))
    exchange.choose_model(body.model)
    if not isinstance(whisper := pipeline.checkpoint.family, Whisper):
        problem = "this route needs a Whisper model, as in `foveal serve openai/whisper-tiny`"
        raise RequestError(f"model {exchange.model_name!r} does not transcribe: {problem}", "model")
    if params.max_tokens == 0:
        raise SamplingError("max_tokens", "must be at least 1 for a transcription")
    timed = body.response_format not in ("json", "text")
    if body.stream and timed:
        raise bad_request("stream", f"needs response_format to be json or text, not {body.response_format}")
    if (with_words := "word" in body.timestamp_granularities) and body.response_format != "verbose_json":
        raise bad_request(
            "timestamp_granularities", "has word, which needs response_format to be verbose_json"
        )
    job = Transcription(
        sound=body.sound(reader, pipeline.options),
        task=task,
        language=body.language,
        hint=body.prompt,
        params=params,
        cache_salt=body.cache_salt,
        timed=timed,
        scored=body.response_format == "verbose_json",
        with_words=with_words,
    )
    events = _Events(exchange, task)
    on_text = events.add if body.stream else None
    transcript = await Transcriber(pipeline, whisper, exchange.reservation, job, on_text).run()
    if body.stream:
        await events.end(transcript)
    elif body.response_format == "text":
        await exchange.reply_with(f"{transcript.text}\n", "text/plain")
    elif body.response_format == "srt":
        await exchange.reply_with(transcript.as_srt(), "text/plain")
    elif body.response_format == "vtt":
        await exchange.reply_with(transcript.as_vtt(), "text/vtt")
    else:
        usage = DurationUsage(math.ceil(transcript.seconds), _details(transcript))
        verbose = (task, transcript.language, transcript.seconds, transcript.segments) if timed else ()
        words = transcript.words if with_words else None
        reply = AudioReply(transcript.text, usage, *verbose, warnings=reader.warnings)
        await exchange.reply(replace(reply, words=words))


def token_usage(transcript: Transcript) -> TokenUsage:
    read, written = transcript.prompt_tokens + transcript.sound_tokens, transcript.completion_tokens
    return TokenUsage(read, written, read + written, _details(transcript))


def _details(transcript: Transcript) -> PromptTokensDetails:
    media = {"audio": transcript.sound_tokens}
    return PromptTokensDetails(transcript.cached_tokens, media, transcript.encoded_tokens)


class _Events:
    def __init__(self, exchange: Exchange, task: str) -> None:
        self._exchange, self._warnings, self._begun = exchange, exchange.reader.warnings, False
        kind = "transcription.chunk" if task == "transcribe" else "translation.chunk"
        self._envelope = new_id("trsc-"), kind, int(time.time()), exchange.model_name

    async def add(self, text: str) -> None:
        if not self._begun:
            self._begun = True
            await self._exchange.begin_events(
                lambda: self._event("transcript.text.delta", "", None, delta="")
            )
        if text:
            await self._send("transcript.text.delta", text, None, delta=text)

    async def end(self, transcript: Transcript) -> None:
        usage = token_usage(transcript)
        await self._send("transcript.text.done", "", "stop", text=transcript.text, usage=usage)
        await self._exchange.end_events()

    async def _send(self, kind: str, content: str, finish_reason: str | None, **fields: Any) -> None:
        warnings, self._warnings = self._warnings, None
        await self._exchange.event(self._event(kind, content, finish_reason, **fields, warnings=warnings))

    def _event(self, kind: str, content: str, finish_reason: str | None, **fields: Any) -> AudioEvent:
        choices = [{"delta": {"content": content}, "finish_reason": finish_reason}]
        return AudioEvent(kind, *self._envelope, choices, **fields)
