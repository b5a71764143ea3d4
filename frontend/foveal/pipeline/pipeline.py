"""The one path of every request: identify its media, plan them, render the prompt, and run it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from foveal.backends.base import Backend, Choice
from foveal.backends.quarantine import QuarantinedRequests
from foveal.errors import ContextExceeded, RequestError, bad_request
from foveal.inputs.conversation import Conversation, least_characters
from foveal.inputs.grammars.chat import ChatGrammar
from foveal.inputs.grammars.check import GrammarCheck
from foveal.inputs.prompt import PreparedPrompt, Prompt, Raw
from foveal.media.content import Content
from foveal.media.item import MAX_ROWS
from foveal.media.processor import MediaProcessor
from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import Checkpoint
from foveal.outputs.generation import Generation
from foveal.outputs.meter import Meter
from foveal.pipeline.adapters import Adapters
from foveal.pipeline.documents import DocumentOpener, text_layers
from foveal.pipeline.noise_filter import NoiseFilter
from foveal.pipeline.planning import Identified, ItemLimits, MediaPlanner
from foveal.pipeline.rendering import TooLong, lay_out, without_surrogates
from foveal.pipeline.resolution import CPU_PIXELS, PixelLimit
from foveal.pipeline.soundtracks import unheard, with_soundtracks
from foveal.runtime.admission import Admission, Reservation
from foveal.runtime.metrics import Metrics
from foveal_shared.constraints import Constraint, Grammar
from foveal_shared.fairness import FairThreads
from foveal_shared.sampling import SamplingParams, check_sampling

T = TypeVar("T")

_INLINE_CHARACTERS = 4096  # a longer prompt is tokenized off the event loop
_MOST_COUNTED = 2**18  # counting stops at this many tokens, or at two contexts if that is more
_MESSAGE_CHARACTERS = 64  # rendering a message or an item costs as much as tokenizing this many
_PREDICTION_CHARACTERS = 8  # how much of a prediction is read, for each token of the context
# The memory of a choice as Python objects: for each token, and for each byte of its serialised parameters.
_TOKEN_BYTES, _PARAMETER_BYTES = 48, 16


class Pipeline:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: OptionResolver,
        item_limits: ItemLimits,
        media: MediaProcessor,
        backend: Backend,
        admission: Admission,
        metrics: Metrics,
        threads: FairThreads,
        grammar_check: GrammarCheck,
        adapters: Adapters,
    ) -> None:
        self.adapters = adapters
        self.metrics = metrics
        self.checkpoint = checkpoint
        self.options = options
        self.backend = backend
        self.admission = admission
        self.media = media
        self.planner = MediaPlanner(checkpoint.family, media, backend.takes_resized_images)
        self.threads = threads
        self._quarantined = QuarantinedRequests()
        self.item_limits = item_limits
        self._hears = bool(
            checkpoint.family and "audio" in checkpoint.family.planners and item_limits.of("audio")
        )
        self._grammar_check = grammar_check
        invites_thought = checkpoint.template is not None and checkpoint.template.mentions_thinking
        self._chat_grammar = ChatGrammar(checkpoint.tokenizer.added_tokens, invites_thought)

    @asynccontextmanager
    async def generate(
        self, reservation: Reservation, prompts: Sequence[Prompt], params: SamplingParams
    ) -> AsyncIterator[Generation]:
        """Start `params.n` choices of each prompt. Leaving the block aborts those that are unfinished.

        A bad request raises `RequestError` or `SamplingError` on entry, while a route can still answer with a
        status. A `max_tokens` that does not fit is cut to the room that is left.
        """
        check_sampling(params, self.backend.vocab_size)
        reservation.reserve_choices(len(prompts) * params.n)
        choices: list[Choice] = []
        contents: dict[str, Content] = {}  # a reranker's prompts share their query, which is read once
        predicted = {prompt.prediction for prompt in prompts}  # a batch's conversations share one
        predictions = {text: await self._tokens_of_prediction(text) for text in predicted}
        for prompt in prompts:
            self._check_can_run(prompt, params)
            prepared = await self.prepare(reservation, prompt, to_run=True, known=contents)
            constrained = replace(params, constraint=await self._constraint(params, prompt, prepared))
            fitted = self._fit(constrained, prepared, prompt.least_room)
            prediction: tuple[int, ...] = ()
            if params.pooling:
                contents |= prepared.contents
            else:
                prediction = predictions[prompt.prediction] + await self._tokens_of_pages(prepared)
            _claim_memory(reservation, prepared, fitted, len(prediction))
            prepared = await self._without_noise(reservation, prepared)
            choices += (
                Choice(prepared, fitted, n, prediction, prompt.is_background) for n in range(params.n)
            )
            if len(prompts) > 1:
                await asyncio.sleep(0)  # a thousand prompts would hold up other streams
        with self._quarantined.refusing(choices):
            async with self.backend.open(choices, reservation.trace) as stream:
                meter = Meter(self.metrics, reservation.trace)
                yield Generation(choices, stream, self.checkpoint.tokenizer, meter)

    async def prepare(
        self,
        reservation: Reservation,
        prompt: Prompt,
        to_run: bool = False,
        known: Mapping[str, Content] = {},
    ) -> PreparedPrompt:
        """Turn a prompt into tokens, decoding no pixel. It may exceed the context unless it is `to_run`.

        `known` has the contents of parts that have been read already, by their paths.
        """
        prompt = replace(prompt, owner=reservation.owner, adapter=prompt.adapter or self.adapters.default)
        self._check_before_reading(prompt)
        parts = [
            replace(p, source=known[p.param], uuid=None) if p.param in known else p for p in prompt.media
        ]
        found = await self.planner.identify(parts, prompt.tenant, reservation) if parts else []
        prompt, media, warnings = await self._open_documents(reservation, prompt, found)
        media = self.planner.adjust_for_counts(media)
        if self._hears:
            media = await with_soundtracks(media, self.media, prompt.tenant)
        else:
            warnings += unheard(media)

        limit = self.pixel_limit(media)
        await limit.fit()  # first by the images alone, so that many are never laid out at full size
        prepared = await self._lay_out(prompt, media, limit, to_run)
        if await limit.fit(len(prepared.tokens)):
            prepared = await self._lay_out(prompt, media, limit, to_run)
        warnings += (f"{item.part.param} {item.plan.lowered}" for item in prepared.items if item.plan.lowered)
        return replace(
            prepared,
            contents={part.param: content for part, content, _ in found},
            warnings=tuple(dict.fromkeys(warnings)),
            pages_param=prompt.pages_param,
            adapter=prompt.adapter,
        )

    @property
    def most_characters(self) -> int:
        """A longer text cannot fit the context."""
        return self.backend.max_model_len * self.checkpoint.tokenizer.longest_token

    def pixel_limit(self, media: Sequence[Identified]) -> PixelLimit:
        cap = CPU_PIXELS if self.backend.is_on_cpu else None
        return PixelLimit(self.planner, media, cap, self.backend.max_model_len)

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        last = self.backend.vocab_size - 1
        if wrong := [token for token in tokens if not 0 <= token <= last]:
            raise bad_request(param, f"has token {wrong[0]}, but ids run from 0 to {last}")

    def _check_can_run(self, prompt: Prompt, params: SamplingParams) -> None:
        """Refuse a request of a kind that this model or this backend does not serve."""
        self._check_fits_cross_attention(prompt)
        if (task := self.checkpoint.task) and not params.pooling:
            does = "scores pairs; use /v1/rerank" if task.reranks else "gives vectors; use /v1/embeddings"
            raise RequestError(f"{prompt.param}: this model only {does}", prompt.param)
        if prompt.cache_salt is not None and not self.backend.takes_tenants:
            problem = "cannot be kept, since the workers share their caches; leave it out"
            raise bad_request("cache_salt", f"{problem}, or serve with --share-worker-caches")

    def _check_before_reading(self, prompt: Prompt) -> None:
        """Refuse a prompt that is wrong or too long whatever its media turn out to be."""
        if isinstance(prompt.content, Conversation):
            self._check_fits_cross_attention(prompt)
        self.check_ids(prompt.ids or [], prompt.param)
        if (length := prompt.length) > self.most_characters:
            raise self._too_long(prompt, f"{length} {'tokens' if prompt.ids else 'characters'}")
        self.item_limits.check(parts := prompt.media, prompt.param)
        if len(parts) >= self.backend.max_model_len:
            raise self._too_long(prompt, f"{len(parts)} items")

    def _check_fits_cross_attention(self, prompt: Prompt) -> None:
        family = self.checkpoint.family
        is_one_sound = isinstance(prompt.content, Raw) and len(prompt.media) == 1
        if family and family.has_cross_attention and not is_one_sound:
            problem = "this model only transcribes one sound; use /v1/audio/transcriptions"
            raise RequestError(f"{prompt.param}: {problem}", prompt.param)

    async def _open_documents(
        self, reservation: Reservation, prompt: Prompt, found: Sequence[Identified]
    ) -> tuple[Prompt, list[Identified], list[str]]:
        """Return the prompt with pages and text in place of its documents, its media then, and warnings."""
        most_characters = self.most_characters
        opener = DocumentOpener(self.media, self.checkpoint, self.item_limits.of("image"), most_characters)
        try:
            prompt = replace(await opener.open(prompt, found), pages_param=opener.pages_param)
        except TooLong:
            prompt = replace(prompt, pages_param=opener.pages_param)
            raise self._too_long(prompt, f"more than {most_characters} characters") from None
        reservation.trace.enter("prompt")
        if opener.characters:
            reservation.hold(opener.characters)
        self.item_limits.check(prompt.media, prompt.param)
        return prompt, opener.media, opener.warnings

    async def _lay_out(
        self, prompt: Prompt, media: Sequence[Identified], limit: PixelLimit, to_run: bool
    ) -> PreparedPrompt:
        most_counted = max(_MOST_COUNTED, 2 * self.backend.max_model_len)
        items, media_tokens, tenant = [], 0, prompt.tenant
        for found in media:
            part = found.part
            item = self.planner.item(found, await limit.plan(part, found.header), tenant)
            items.append(replace(item, tower_key=prompt.adapter.tower_key) if prompt.adapter else item)
            media_tokens += len(items[-1].plan.tokens)
            if media_tokens > max(most_counted, MAX_ROWS if part.page and not to_run else 0):
                raise self._too_long(prompt, f"{media_tokens} tokens or more")
        most = self.backend.max_model_len if to_run else most_counted
        messages = len(prompt.content.messages) if isinstance(prompt.content, Conversation) else 0
        work = prompt.length + (messages + len(items)) * _MESSAGE_CHARACTERS
        try:
            if work > _INLINE_CHARACTERS:
                return await self.threads.run(lay_out, prompt, items, self.checkpoint, most, cost=work)
            return lay_out(prompt, items, self.checkpoint, most)
        except TooLong:
            raise self._too_long(prompt, f"more than {most} tokens") from None

    async def _without_noise(self, reservation: Reservation, prepared: PreparedPrompt) -> PreparedPrompt:
        if not any(item.part.noise_tolerance for item in prepared.items):
            return prepared
        reservation.trace.enter("cut")
        noise = NoiseFilter(self.threads)
        return replace(
            prepared, items=tuple([await noise.apply(item, reservation) for item in prepared.items])
        )

    async def _tokens_of_pages(self, prepared: PreparedPrompt) -> tuple[int, ...]:
        """Tokenize the pages' text layers as a prediction, since OCR mostly reproduces them."""
        if not self.backend.takes_drafts:
            return ()
        most = self.backend.max_model_len * _PREDICTION_CHARACTERS
        return await self._tokens_of_prediction(await text_layers(prepared.items, self.media, most))

    async def _tokens_of_prediction(self, text: str) -> tuple[int, ...]:
        """Tokenize a prediction. It changes no answer, so it is not escaped, and is cut if too long."""
        if not (text := text[: self.backend.max_model_len * _PREDICTION_CHARACTERS]):
            return ()
        tokens = await self.threads.run(
            self.checkpoint.tokenizer.encode, without_surrogates(text), cost=len(text)
        )
        return tuple(t for t in tokens[: self.backend.max_model_len] if t < self.backend.vocab_size)

    async def _constraint(
        self, params: SamplingParams, prompt: Prompt, prepared: PreparedPrompt
    ) -> Constraint | None:
        """Check the caller's grammars, and add a chat's reasoning and tool calls around the answer's."""
        chat = prompt.content if isinstance(prompt.content, Conversation) and not params.pooling else None
        answer = params.constraint if isinstance(params.constraint, Grammar) else None
        work = least_characters(chat.tools.shown) if chat and chat.tools else 0

        async def build(make: Callable[..., T], *arguments: object) -> T:
            """Many tools' grammars take long enough to hold up other streams."""
            if work > _INLINE_CHARACTERS:
                return await self.threads.run(make, chat, prepared.markup, *arguments, cost=work)
            return make(chat, prepared.markup, *arguments)

        schemas = await build(self._chat_grammar.parts) if chat else []
        if answer or schemas:
            await self._grammar_check.check([answer, *schemas] if answer else schemas, prepared.tenant)
        return await build(self._chat_grammar.of, answer) if chat else params.constraint

    def _too_long(self, prompt: Prompt | PreparedPrompt, size: str) -> RequestError:
        """Make the error. It has the phrases by which Anthropic's and OpenAI's clients recognise it."""
        advice = f"; choose fewer pages with {prompt.pages_param}" if prompt.pages_param else ""
        if self.checkpoint.task and not advice:
            advice = "; truncate_prompt_tokens cuts a text to fit"
        answer = "" if self.checkpoint.task else ", the answer included"
        return ContextExceeded(
            f"{prompt.param}: the prompt is too long at {size}. This model's maximum context length is "
            f"{self.backend.max_model_len} tokens{answer}{advice}",
            prompt.pages_param or prompt.param,
        )

    def _fit(self, params: SamplingParams, prompt: PreparedPrompt, least_room: int) -> SamplingParams:
        """Fill in `max_tokens` and the stop tokens."""
        length, param = len(prompt.tokens), prompt.param
        room = self.backend.max_model_len - length
        if not length:
            raise bad_request(param, "is empty")
        if room < max(least_room, params.max_tokens != 0):
            raise self._too_long(prompt, f"{length} tokens")
        # Nothing may follow a complete answer, so under a constraint the end token always ends it.
        ignores_eos = params.pooling or (params.ignore_eos and not params.constraint)
        stops = tuple({*params.stop_token_ids, *(() if ignores_eos else self.checkpoint.eos_tokens)})
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        fitted = replace(params, max_tokens=max_tokens, stop_token_ids=stops)
        check_sampling(fitted, self.backend.vocab_size)
        return fitted


def _claim_memory(
    reservation: Reservation, prompt: PreparedPrompt, params: SamplingParams, predicted_tokens: int
) -> None:
    """Claim what a prompt's choices take as Python objects, and its pixels once they are decoded."""
    tokens, packed = len(prompt.tokens) + predicted_tokens, len(msgspec.msgpack.encode(params))
    reservation.hold(params.n * (tokens * _TOKEN_BYTES + packed * _PARAMETER_BYTES))
    for item in prompt.items:
        reservation.share(item.key, item.plan.pixel_bytes)
