"""Drive Whisper through a sound. Each step is an ordinary request, so it is cached and survives a restart."""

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
from foveal.media.content import MediaFile
from foveal.media.item import MediaPart, blamed_on
from foveal.media.sources.samples import Samples
from foveal.media.transforms.spectrum import Waveform
from foveal.media.workers.jobs import Decode
from foveal.models.families.whisper import Language, Whisper
from foveal.outputs.generation import Generation, TokenOutput
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.speech.pauses import Pauses
from foveal.pipeline.speech.segments import split_window
from foveal.pipeline.speech.transcript import Segment, Transcript
from foveal.runtime.admission import Reservation
from foveal_shared.constraints import OneOf
from foveal_shared.sampling import SamplingParams, check_sampling

_LEAST_SECONDS = 0.2  # a shorter rest of a sound holds no word, and Whisper would invent one
# OpenAI's thresholds. Text that compresses better is a loop, and is tried again at these temperatures.
_LOOPING_RATIO, _TEMPERATURES = 2.4, (0.2, 0.4, 0.6, 0.8, 1.0)
_DOUBTFUL_LOGPROB, _SURE_SILENCE = -1.0, 0.6
_MAX_HINT = 2**14  # characters


class Transcription(Struct, frozen=True, kw_only=True):
    sound: MediaPart
    task: str  # "transcribe" or "translate"
    language: str | None  # that of the sound; None has it detected
    hint: str  # text that might have come before, which steers spelling and style
    params: SamplingParams
    cache_salt: str | None
    timed: bool  # segments are wanted
    scored: bool  # and with them the chance that their window has no speech


class _Reading(Struct, frozen=True):
    """One try at a window."""

    steps: list[TokenOutput]
    temperature: float
    avg_logprob: float
    compression_ratio: float


class Transcriber:
    """`on_text` gets a window's text once that is settled: by token, or whole where there are timestamps.

    It also gets an empty one whenever the engine is given a window, so its first call means "accepted".
    """

    def __init__(
        self,
        pipeline: Pipeline,
        whisper: Whisper,
        reservation: Reservation,
        job: Transcription,
        on_text: Callable[[str], Awaitable[None]] | None,
    ) -> None:
        """Raises a caller's mistakes."""
        check_sampling(job.params, pipeline.backend.vocab_size)
        if job.task == "translate" and not whisper.markers.languages:
            raise bad_request("model", "knows only English, so it cannot translate")
        self._transcript, self._on_text = Transcript(), on_text
        self._pipeline, self._reservation, self._job, self._markers = (
            pipeline,
            reservation,
            job,
            whisper.markers,
        )
        self._tokenizer = pipeline.checkpoint.tokenizer
        self._rate = whisper.extractor.sampling_rate
        self._window = whisper.extractor.chunk_length * self._rate
        self._tick = self._window // whisper.markers.rows  # the samples between two timestamps
        self._language = self._stated_language()
        self._lead = [*self._hint(), whisper.markers.start]

    async def run(self) -> Transcript:
        whole, samples = await self._open()
        pauses = await self._pipeline.threads.run(Pauses, samples, self._rate, cost=len(samples))
        length, timed = len(samples), self._job.timed or len(samples) > self._window
        start = pauses.next_sound(0)
        while not start or length - start >= _LEAST_SECONDS * self._rate:
            if not timed:  # a file that is heard at one go is its own window
                await self._hear_text(whole)
                break
            # A window ends where a pause begins, so that what follows has its own time.
            end = min(start + self._window, pauses.next_pause(start) or length)
            window = replace(whole, source=Samples(samples[start:end], self._rate))
            ticks = await self._hear_segments(window, start, math.ceil((end - start) / self._tick))
            start += ticks * self._tick
            start = pauses.next_sound(end if 0 < end - start < _LEAST_SECONDS * self._rate else start)
        await self._tell("")
        self._transcript.language = self._language.name if self._language else "english"
        return self._transcript

    async def _open(self) -> tuple[MediaPart, NDArray[np.float32]]:
        part = self._job.sound
        tenant = tenant_of(self._reservation.owner, self._job.cache_salt)
        ((content, facts),) = await self._pipeline.planner.identify([part], tenant, self._reservation)
        assert isinstance(content, MediaFile)
        self._transcript.seconds, length = facts.seconds, facts.samples_at(self._rate)
        self._reservation.hold(4 * length)
        with blamed_on(part.param):
            job = Decode(Waveform(self._rate, length), (0,), b"")
            ((waveform,),) = await self._pipeline.media.workers.run(job, content)
        return replace(part, source=content, uuid=None), np.frombuffer(waveform.data, np.float32)

    async def _hear_text(self, sound: MediaPart) -> None:
        reading = await self._hear(sound, timed=False)
        if reading.avg_logprob >= _DOUBTFUL_LOGPROB or await self._silence(sound) <= _SURE_SILENCE:
            for step in reading.steps:
                if step.token < self._markers.rules.end:
                    await self._add_text(step.text)

    async def _hear(self, sound: MediaPart, timed: bool) -> _Reading:
        """A window that loops is tried again, unless the caller has asked for it to go on."""
        params = self._job.params
        best = await self._read(sound, timed, params)
        for temperature in () if params.ignore_eos or params.min_tokens else _TEMPERATURES:
            if best.compression_ratio > _LOOPING_RATIO and temperature > params.temperature:
                again = replace(params, temperature=temperature, seed=params.seed or 0)
                reading = await self._read(sound, timed, again)
                if reading.compression_ratio <= _LOOPING_RATIO and (
                    reading.avg_logprob >= _DOUBTFUL_LOGPROB or best.steps[-1].finish_reason == "length"
                ):
                    best = reading
        return best

    async def _read(self, sound: MediaPart, timed: bool, params: SamplingParams) -> _Reading:
        markers, tokens = self._markers, [*self._lead]
        if markers.languages:
            if self._language is None:
                by_token = {language.token: language for language in markers.languages}
                self._language = by_token[(await self._probe(sound, [markers.start], tuple(by_token))).token]
            tokens += [self._language.token, markers.tasks[self._job.task]]
        tokens += [] if timed else [markers.no_timestamps]
        rules = replace(markers.rules, first_timestamp=markers.no_timestamps + 1 if timed else None)
        async with self._generating(
            sound, tokens, replace(params, constraint=rules, logprobs=0)
        ) as generation:
            steps = [step async for step in generation]
        usage, transcript = generation.usage, self._transcript
        transcript.prompt_tokens += usage.prompt_tokens
        transcript.completion_tokens += usage.completion_tokens
        transcript.cached_tokens += usage.prompt_tokens_details.cached_tokens
        transcript.sound_tokens += markers.rows
        text = self._words([step.token for step in steps]).encode()
        avg_logprob = fmean(step.logprobs.chosen for step in steps if step.logprobs)
        return _Reading(steps, params.temperature, avg_logprob, len(text) / len(zlib.compress(text)))

    async def _silence(self, sound: MediaPart) -> float:
        """The model's own chance that the window has no speech."""
        step = await self._probe(sound, self._lead, (self._markers.no_speech,))
        return math.exp(step.logprobs.chosen) if step.logprobs else 0.0

    async def _hear_segments(self, sound: MediaPart, start: int, ticks: int) -> int:
        """Returns how many of the window's ticks they cover."""
        reading, transcript = await self._hear(sound, timed=True), self._transcript
        is_doubtful = reading.avg_logprob < _DOUBTFUL_LOGPROB
        silence = await self._silence(sound) if self._job.scored or is_doubtful else 0.0
        if is_doubtful and silence > _SURE_SILENCE:
            return ticks
        tokens = [step.token for step in reading.steps if step.finish_reason != "stop"]
        segments, covered = split_window(tokens, self._markers.no_timestamps + 1, ticks)
        text = self._words([token for segment in segments for token in segment.tokens])

        def seconds(tick: int) -> float:
            return round(min((start + min(tick, ticks) * self._tick) / self._rate, transcript.seconds), 3)

        for segment in segments:
            if (words := self._words(segment.tokens)).strip():
                transcript.segments.append(
                    Segment(
                        id=len(transcript.segments),
                        seek=start * 100 // self._rate,
                        start=seconds(segment.start),
                        end=seconds(segment.end),
                        text=words,
                        tokens=list(segment.tokens),
                        temperature=reading.temperature,
                        avg_logprob=reading.avg_logprob,
                        compression_ratio=reading.compression_ratio,
                        no_speech_prob=silence,
                    )
                )
        await self._add_text(text)
        return min(covered, ticks)

    async def _probe(self, sound: MediaPart, tokens: list[int], among: tuple[int, ...]) -> TokenOutput:
        """The likeliest of some tokens, with its probability."""
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, constraint=OneOf(among))
        params = replace(params, extra_args=self._job.params.extra_args)
        async with self._generating(sound, tokens, params) as generation:
            (step,) = [step async for step in generation]
        return step

    @asynccontextmanager
    async def _generating(
        self, sound: MediaPart, tokens: list[int], params: SamplingParams
    ) -> AsyncIterator[Generation]:
        prompt = Prompt(Raw(tokens, (sound,)), "prompt", cache_salt=self._job.cache_salt)
        with self._reservation.temporary_claims():
            async with self._pipeline.generate(
                self._reservation, [prompt], params, clip_max_tokens=True
            ) as generation:
                await self._tell("")
                yield generation
        self._transcript.encoded_tokens += generation.usage.prompt_tokens_details.encoded_tokens or 0

    async def _add_text(self, text: str) -> None:
        if text := text if self._transcript.text else text.lstrip():
            self._transcript.text += text
            await self._tell(text)

    async def _tell(self, text: str) -> None:
        if self._on_text:
            await self._on_text(text)

    def _words(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._markers.rules.end], True)

    def _stated_language(self) -> Language | None:
        """A code, a code with a region, or a name."""
        if (given := self._job.language) is None:
            return None
        wanted = re.split("[-_]", given.strip().lower())[0]
        languages = self._markers.languages or (Language("en", "english", self._markers.start),)
        if language := next((own for own in languages if wanted in (own.code, own.name)), None):
            return language
        codes = ", ".join(sorted(language.code for language in languages))
        raise bad_request("language", f"is {quoted(given)}, but must be one of {codes}")

    def _hint(self) -> list[int]:
        """Its end, in half of the context at most. It is cut where it looks like a marker, to stay text."""
        room = self._pipeline.backend.max_model_len // 2 - 1
        if not (hint := self._job.hint[-_MAX_HINT:].strip()) or room < 1:
            return []
        tokens = [
            token for text in re.split(r"(?<=<)(?=\|)", f" {hint}") for token in self._tokenizer.encode(text)
        ]
        return [self._markers.previous, *tokens[-room:]]
