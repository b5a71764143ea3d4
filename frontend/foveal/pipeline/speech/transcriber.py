"""Run Whisper over a sound, in ordinary requests, so that the work is cached and survives a restart."""

import math
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from statistics import fmean

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.errors import bad_request, quoted
from foveal.inputs.prompt import Prompt, Raw, tenant_of
from foveal.media.content import MediaFile, Sound
from foveal.media.item import MediaPart, blamed_on
from foveal.media.sources.objects import Samples
from foveal.media.transforms.spectrum import Waveform
from foveal.media.workers.jobs import Decode
from foveal.models.families.whisper import Language, Whisper
from foveal.outputs.generation import Generation, TokenOutput
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.speech.pauses import Pauses
from foveal.pipeline.speech.transcript import Segment, Transcript, Word, split_window
from foveal.pipeline.speech.words import split_words
from foveal.runtime.admission import Reservation
from foveal_shared.constraints import OneOf
from foveal_shared.sampling import Alignment, SamplingParams, check_sampling

_LEAST_SECONDS = 0.2  # a shorter remainder holds no word, and Whisper would invent one
# OpenAI's thresholds. Text that compresses better is a loop, and is tried again at these temperatures.
_LOOPING_RATIO, _TEMPERATURES = 2.4, (0.2, 0.4, 0.6, 0.8, 1.0)
_DOUBTFUL_LOGPROB, _SURE_SILENCE = -1.0, 0.6
_MAX_HINT = 2**14  # characters


class Transcription(Struct, frozen=True, kw_only=True):
    sound: MediaPart
    task: str  # "transcribe" or "translate"
    language: str | None  # of the sound; with None it is detected
    hint: str  # text that might have come before, which steers spelling and style
    params: SamplingParams
    cache_salt: str | None
    timed: bool  # whether segments are wanted
    scored: bool  # whether each segment needs its `no_speech_prob`
    with_words: bool  # whether each word needs its times


class _Attempt(Struct, frozen=True):
    """One attempt to transcribe a window."""

    prompt: list[int]
    outputs: list[TokenOutput]
    temperature: float
    avg_logprob: float
    compression_ratio: float


class Transcriber:
    """Transcribes one sound. `on_text` gets a window's final text: by token, or whole if it has timestamps.

    It also gets an empty text whenever the engine is given a window, so its first call means "accepted".
    """

    def __init__(
        self,
        pipeline: Pipeline,
        whisper: Whisper,
        reservation: Reservation,
        request: Transcription,
        on_text: Callable[[str], Awaitable[None]] | None,
    ) -> None:
        """Raises `RequestError` or `SamplingError` for a bad request."""
        check_sampling(request.params, pipeline.backend.vocab_size)
        if request.task == "translate" and not whisper.markers.languages:
            raise bad_request("model", "knows only English, so it cannot translate")
        self._transcript, self._on_text = Transcript(), on_text
        self._pipeline, self._reservation, self._request = pipeline, reservation, request
        self._markers = whisper.markers
        self._tokenizer = pipeline.checkpoint.tokenizer
        self._rate = whisper.extractor.sampling_rate
        self._window = whisper.extractor.chunk_length * self._rate
        self._tick = self._window // whisper.markers.rows  # the samples between two timestamps
        self._language = stated_language(whisper, request.language, "language")
        self._prefix = [*self._hint(), whisper.markers.start]

    async def run(self) -> Transcript:
        whole, samples = await self._open()
        pauses = await self._pipeline.threads.run(Pauses, samples, self._rate, cost=len(samples))
        length, timed = len(samples), self._request.timed or len(samples) > self._window
        start = pauses.next_sound(0)
        while not start or length - start >= _LEAST_SECONDS * self._rate:
            if not timed:  # the whole file is one window
                await self._transcribe_text(whole)
                break
            # A window ends where a pause begins, so that what follows has its own time.
            end = min(start + self._window, pauses.next_pause(start) or length)
            window = replace(whole, source=Samples(samples[start:end], self._rate))
            ticks = await self._transcribe_segments(window, start, math.ceil((end - start) / self._tick))
            start += ticks * self._tick
            start = pauses.next_sound(end if 0 < end - start < _LEAST_SECONDS * self._rate else start)
        await self._emit("")
        self._transcript.language = self._language.name if self._language else "english"
        return self._transcript

    async def _open(self) -> tuple[MediaPart, NDArray[np.float32]]:
        part = self._request.sound
        tenant = tenant_of(self._reservation.owner, self._request.cache_salt)
        ((_, content, header),) = await self._pipeline.planner.identify([part], tenant, self._reservation)
        assert isinstance(content, MediaFile)
        assert isinstance(header, Sound)
        self._transcript.seconds, length = header.seconds, header.samples_at(self._rate)
        self._reservation.hold(4 * length)
        with blamed_on(part.param):
            job = Decode(Waveform(self._rate, length), (0,), b"")
            ((waveform,),) = await self._pipeline.media.workers.run(job, content)
        return replace(part, source=content, uuid=None), np.frombuffer(waveform.data, np.float32)

    async def _transcribe_text(self, sound: MediaPart) -> None:
        attempt = await self._best_attempt(sound, timed=False)
        if attempt.avg_logprob >= _DOUBTFUL_LOGPROB or await self._no_speech_prob(sound) <= _SURE_SILENCE:
            for output in attempt.outputs:
                if output.token < self._markers.rules.end:
                    await self._add_text(output.text)

    async def _best_attempt(self, sound: MediaPart, timed: bool) -> _Attempt:
        """Transcribe a window, and again if it loops, unless `ignore_eos` or `min_tokens` asks for that."""
        params = self._request.params
        best = await self._attempt(sound, timed, params)
        for temperature in () if params.ignore_eos or params.min_tokens else _TEMPERATURES:
            if best.compression_ratio > _LOOPING_RATIO and temperature > params.temperature:
                again = replace(params, temperature=temperature, seed=params.seed or 0)
                attempt = await self._attempt(sound, timed, again)
                if attempt.compression_ratio <= _LOOPING_RATIO and (
                    attempt.avg_logprob >= _DOUBTFUL_LOGPROB or best.outputs[-1].finish_reason == "length"
                ):
                    best = attempt
        return best

    async def _attempt(self, sound: MediaPart, timed: bool, params: SamplingParams) -> _Attempt:
        markers, tokens = self._markers, [*self._prefix]
        if markers.languages:
            if self._language is None:
                by_token = {language.token: language for language in markers.languages}
                detected = await self._likeliest(sound, [markers.start], tuple(by_token))
                self._language = by_token[detected.token]
            tokens += [self._language.token, markers.tasks[self._request.task]]
        tokens += [] if timed else [markers.no_timestamps]
        rules = replace(markers.rules, first_timestamp=markers.no_timestamps + 1 if timed else None)
        async with self._generating(
            sound, tokens, replace(params, constraint=rules, logprobs=0)
        ) as generation:
            outputs = [output async for output in generation]
        usage, transcript = generation.usage, self._transcript
        transcript.prompt_tokens += usage.prompt_tokens
        transcript.completion_tokens += usage.completion_tokens
        transcript.cached_tokens += usage.prompt_tokens_details.cached_tokens
        transcript.sound_tokens += markers.rows
        text = self._text_of([output.token for output in outputs]).encode()
        avg_logprob = fmean(output.logprobs.chosen for output in outputs if output.logprobs)
        return _Attempt(
            tokens, outputs, params.temperature, avg_logprob, len(text) / len(zlib.compress(text))
        )

    async def _no_speech_prob(self, sound: MediaPart) -> float:
        """Ask the model for the probability that the window has no speech."""
        output = await self._likeliest(sound, self._prefix, (self._markers.no_speech,))
        return math.exp(output.logprobs.chosen) if output.logprobs else 0.0

    async def _transcribe_segments(self, sound: MediaPart, start: int, ticks: int) -> int:
        """Add a window's segments to the transcript, and return how many of its ticks they cover."""
        attempt, transcript = await self._best_attempt(sound, timed=True), self._transcript
        is_doubtful = attempt.avg_logprob < _DOUBTFUL_LOGPROB
        silence = await self._no_speech_prob(sound) if self._request.scored or is_doubtful else 0.0
        if is_doubtful and silence > _SURE_SILENCE:
            return ticks
        tokens = [output.token for output in attempt.outputs if output.finish_reason != "stop"]
        segments, covered = split_window(tokens, self._markers.no_timestamps + 1, ticks)
        text = self._text_of([token for segment in segments for token in segment.tokens])

        def seconds(tick: int) -> float:
            return round(min((start + min(tick, ticks) * self._tick) / self._rate, transcript.seconds), 3)

        for segment in segments:
            if (segment_text := self._text_of(segment.tokens)).strip():
                transcript.segments.append(
                    Segment(
                        id=len(transcript.segments),
                        seek=start * 100 // self._rate,
                        start=seconds(segment.start),
                        end=seconds(segment.end),
                        text=segment_text,
                        tokens=list(segment.tokens),
                        temperature=attempt.temperature,
                        avg_logprob=attempt.avg_logprob,
                        compression_ratio=attempt.compression_ratio,
                        no_speech_prob=silence,
                    )
                )
        if self._request.with_words and text.strip():
            rows, place = await self._align(sound, attempt.prompt, tokens, ticks), 0
            for segment in segments:
                places = [
                    place + n for n, token in enumerate(segment.tokens) if token < self._markers.rules.end
                ]
                code = self._language.code if self._language else None
                for word, span in split_words([tokens[n] for n in places], self._tokenizer.token_bytes, code):
                    # A token's attention is on what follows it, so its row is where it ends.
                    first, last = places[span[0]], places[span[-1]]
                    begins = max(rows[first - 1] if first else 0, segment.start)
                    transcript.words.append(Word(word, seconds(begins), seconds(max(rows[last], begins))))
                place += len(segment.tokens)
        await self._add_text(text)
        return min(covered, ticks)

    async def _align(self, sound: MediaPart, prompt: list[int], tokens: list[int], ticks: int) -> list[int]:
        """Ask the model for the tick of each of a window's tokens."""
        alignment = Alignment(len(prompt), ticks, self._markers.alignment_heads)
        params = SamplingParams(max_tokens=0, alignment=alignment, extra_args=self._request.params.extra_args)
        async with self._generating(sound, [*prompt, *tokens], params) as generation:
            (output,) = [output async for output in generation]
        assert output.aligned_rows is not None
        return output.aligned_rows

    async def _likeliest(self, sound: MediaPart, tokens: list[int], among: tuple[int, ...]) -> TokenOutput:
        """Ask the model for the likeliest of these tokens, with its probability."""
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, constraint=OneOf(among))
        params = replace(params, extra_args=self._request.params.extra_args)
        async with self._generating(sound, tokens, params) as generation:
            (output,) = [output async for output in generation]
        return output

    @asynccontextmanager
    async def _generating(
        self, sound: MediaPart, tokens: list[int], params: SamplingParams
    ) -> AsyncIterator[Generation]:
        prompt = Prompt(Raw(tokens, (sound,)), "prompt", cache_salt=self._request.cache_salt)
        with self._reservation.temporary_claims():
            async with self._pipeline.generate(self._reservation, [prompt], params) as generation:
                await self._emit("")
                yield generation
        self._transcript.encoded_tokens += generation.usage.prompt_tokens_details.encoded_tokens or 0

    async def _add_text(self, text: str) -> None:
        if text := text if self._transcript.text else text.lstrip():
            self._transcript.text += text
            await self._emit(text)

    async def _emit(self, text: str) -> None:
        if self._on_text:
            await self._on_text(text)

    def _text_of(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._markers.rules.end], True)

    def _hint(self) -> list[int]:
        """Tokenize the hint's end, for half the context at most. It is split so that it spells no marker."""
        room = self._pipeline.backend.max_model_len // 2 - 1
        if not (hint := self._request.hint[-_MAX_HINT:].strip()) or room < 1:
            return []
        tokens = [
            token for text in re.split(r"(?<=<)(?=\|)", f" {hint}") for token in self._tokenizer.encode(text)
        ]
        return [self._markers.previous, *tokens[-room:]]


def stated_language(whisper: Whisper, given: str | None, param: str) -> Language | None:
    """Find the language that the caller gave as a code, a code with a region, or a name."""
    if given is None:
        return None
    wanted = re.split("[-_]", given.strip().lower())[0]
    languages = whisper.markers.languages or (Language("en", "english", whisper.markers.start),)
    if language := next((known for known in languages if wanted in (known.code, known.name)), None):
        return language
    codes = ", ".join(sorted(language.code for language in languages))
    raise bad_request(param, f"is {quoted(given)}, but must be one of {codes}")
