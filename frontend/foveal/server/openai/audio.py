"""`POST /v1/audio/transcriptions` and `POST /v1/audio/translations`."""

import math
import time
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.media.item import MediaPart, check_uuid
from foveal.media.options import OptionResolver
from foveal.models.families.whisper import Whisper
from foveal.outputs.generation import PromptTokensDetails
from foveal.pipeline.speech.transcriber import Transcriber, Transcription
from foveal.pipeline.speech.transcript import Transcript
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Reader
from foveal.server.service import ONE_PLAIN_CHOICE, Json, RouteFields, Service, new_id


class AudioRequest(RouteFields, frozen=True, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = ONE_PLAIN_CHOICE | {
        "chunking_strategy": ("auto",),
        "include": ([],),
        "keywords": ([],),
        "known_speaker_names": ([],),
        "known_speaker_references": ([],),
        "languages": ([],),
        "stop": ([],),
        "structured_outputs": (),
        "timestamp_granularities": ([], ["segment"], "segment"),
        "to_language": ("en",),
    }
    ignored = frozenset({"stream_continuous_usage_stats", "stream_include_usage", "user"})

    file: Any = None
    file_url: str | None = None
    uuid: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    cache_salt: str | None = None
    mm_processor_kwargs: Any = None

    def sound(self, reader: Reader, book: OptionResolver) -> MediaPart:
        if self.file is not None and self.file_url is not None:
            raise bad_request("file_url", "cannot be given together with file")
        if self.file is None and self.file_url is None and self.uuid is None:
            raise bad_request("file", "is required, unless there is a file_url or a uuid")
        if not isinstance(self.file, bytearray | None):
            raise bad_request("file", "must be uploaded in a form; in JSON, give file_url")
        source, param = (self.file, "file") if self.file_url is None else (self.file_url, "file_url")
        levels = book.read(self.mm_processor_kwargs, "mm_processor_kwargs", reader.unknown)
        return book.settle(MediaPart("audio", source, param, None, check_uuid(self.uuid, "uuid")), levels)


async def transcriptions(service: Service, exchange: Exchange) -> None:
    await _hear(service, exchange, "transcribe")


async def translations(service: Service, exchange: Exchange) -> None:
    await _hear(service, exchange, "translate")


async def _hear(service: Service, exchange: Exchange, task: str) -> None:
    reader, pipeline = Reader(), service.pipeline
    body = reader.read(AudioRequest, exchange.body)
    params = body.sampling(reader, replace(pipeline.checkpoint.sampling, temperature=0))
    service.check_model(body.model)
    if not isinstance(whisper := pipeline.checkpoint.family, Whisper):
        problem = "this route needs a Whisper model, as in `foveal serve openai/whisper-tiny`"
        raise RequestError(f"model {service.model_name!r} does not transcribe: {problem}", "model")
    timed = body.response_format not in ("json", "text")
    if body.stream and timed:
        raise bad_request("stream", f"needs response_format to be json or text, not {body.response_format}")
    job = Transcription(
        sound=body.sound(reader, pipeline.options),
        task=task,
        language=body.language,
        hint=body.prompt,
        params=params,
        cache_salt=body.cache_salt,
        timed=timed,
        scored=body.response_format == "verbose_json",
    )
    events = _Events(exchange, service.model_name, task, reader.remarks)
    with body.naming_errors():
        transcriber = Transcriber(
            pipeline, whisper, exchange.reservation, job, events.add if body.stream else None
        )
        transcript = await transcriber.run()
    if body.stream:
        await events.end(transcript)
    elif body.response_format == "text":
        await exchange.reply_text(f"{transcript.text}\n", "text/plain")
    elif body.response_format == "srt":
        await exchange.reply_text(transcript.as_srt(), "text/plain")
    elif body.response_format == "vtt":
        await exchange.reply_text(transcript.as_vtt(), "text/vtt")
    else:
        usage = {"type": "duration", "seconds": math.ceil(transcript.seconds), **_details(transcript)}
        more = {
            "task": task,
            "language": transcript.language,
            "duration": transcript.seconds,
            "segments": transcript.segments,
        }
        await exchange.reply(
            {"text": transcript.text, **(more if timed else {}), "usage": usage, **reader.remarks}
        )


def _details(transcript: Transcript) -> Json:
    details = PromptTokensDetails(
        transcript.cached_tokens, {"audio": transcript.sound_tokens}, transcript.encoded_tokens
    )
    return {"prompt_tokens_details": details}


class _Events:
    """Each has OpenAI's fields, and beside them those of vLLM's chunk."""

    def __init__(self, exchange: Exchange, model: str, task: str, remarks: Json) -> None:
        self._exchange, self._once, self._begun = exchange, remarks, False
        kind = "transcription.chunk" if task == "transcribe" else "translation.chunk"
        self._envelope = {"id": new_id("trsc-"), "object": kind, "created": int(time.time()), "model": model}

    async def add(self, text: str) -> None:
        if not self._begun:
            self._begun = True
            await self._exchange.begin_events()
        if text:
            await self._send({"type": "transcript.text.delta", "delta": text}, text, None)

    async def end(self, transcript: Transcript) -> None:
        read, written = transcript.prompt_tokens + transcript.sound_tokens, transcript.completion_tokens
        usage = {
            "type": "tokens",
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        done = {
            "type": "transcript.text.done",
            "text": transcript.text,
            "usage": usage | _details(transcript),
        }
        await self._send(done, "", "stop")
        await self._exchange.end_events()

    async def _send(self, event: Json, text: str, finish_reason: str | None) -> None:
        once, self._once = self._once, {}
        choice = {"delta": {"content": text}, "finish_reason": finish_reason}
        await self._exchange.event({**event, **self._envelope, "choices": [choice], **once})
