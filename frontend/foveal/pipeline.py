"""The one path of every request: identify, plan, prompt, backend, outputs."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from foveal.backends.local import LocalBackend
from foveal.backends.stream import Choice
from foveal.checkpoint import Checkpoint, load_checkpoint
from foveal.download import read_model_type
from foveal.errors import RequestError
from foveal.families import FAMILIES
from foveal.media.library import MediaLibrary
from foveal.media.workers import MediaWorkers
from foveal.outputs.generation import Generation
from foveal.prompt import Intermediate, Prompt, expand, tokenize
from foveal.tasks import gather_in_order
from foveal_shared.config import EngineConfig
from foveal_shared.sampling import SamplingError, SamplingParams, check_sampling

_INLINE_CHARACTERS = 4096  # a longer prompt is tokenized off the event loop


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, library: MediaLibrary, backend: LocalBackend) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self._library = library

    @asynccontextmanager
    async def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> AsyncIterator[Generation]:
        """Start `params.n` choices of each prompt. Leaving the block aborts those that are unfinished.

        A caller's mistake (`RequestError`, `SamplingError`) is raised on entry,
        while a route can still answer with a status.
        """
        check_sampling(params, self.backend.vocab_size)
        if params.seed is None:
            params = replace(params, seed=secrets.randbits(63))
        choices = []
        for prompt in prompts:
            prepared = await self.prepare(prompt)
            fitted = self._fit(params, len(prepared.tokens), prompt.param)
            choices += [Choice(prepared, fitted, number) for number in range(params.n)]
        async with self.backend.open(choices, self._library) as stream:
            yield Generation(choices, stream, self.checkpoint.tokenizer)

    async def prepare(self, prompt: Prompt) -> Intermediate:
        """Count and lay out a prompt. Only headers are read, so a refusal costs no decoding."""
        tokens = await self._tokenize(prompt)
        items = await gather_in_order(self._library.identify(part, prompt.tenant) for part in prompt.media)
        length = len(tokens) + sum(len(item.plan.tokens) - 1 for item in items)
        if length >= self.backend.max_model_len:
            raise self._too_long(prompt, f"{length} tokens")
        return expand(tokens, items, prompt.tenant)

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        if prompt.media and self.checkpoint.family is None:
            param = prompt.media[0].param
            raise RequestError(f"{param}: this model reads only text", param)
        if isinstance(prompt.content, list):
            last = self.backend.vocab_size - 1
            if wrong := [token for token in prompt.content if not 0 <= token <= last]:
                raise RequestError(
                    f"{prompt.param} has token {wrong[0]}, but ids run from 0 to {last}", prompt.param
                )
        elif prompt.length > self.backend.max_model_len * self.checkpoint.tokenizer.longest_token:
            raise self._too_long(prompt, f"{prompt.length} characters")
        if prompt.length > _INLINE_CHARACTERS:
            return await asyncio.to_thread(tokenize, prompt, self.checkpoint)
        return tokenize(prompt, self.checkpoint)

    def _too_long(self, prompt: Prompt, size: str) -> RequestError:
        return RequestError(
            f"{prompt.param}: the prompt is too long at {size}; the model's maximum context length is "
            f"{self.backend.max_model_len} tokens, the answer included",
            prompt.param,
        )

    def _fit(self, params: SamplingParams, length: int, param: str) -> SamplingParams:
        """Settle when a choice ends, for a prompt of this length."""
        room = self.backend.max_model_len - length
        if params.max_tokens is not None and params.max_tokens > room:
            problem = (
                f"is {params.max_tokens}, but {param} has {length} tokens and the model's maximum context "
                f"length is {self.backend.max_model_len} tokens; ask for at most {room}"
            )
            raise SamplingError("max_tokens", problem)
        eos = () if params.ignore_eos else self.checkpoint.eos_tokens
        stops = tuple({*params.stop_token_ids, *eos})
        fitted = replace(params, max_tokens=params.max_tokens or room, stop_token_ids=stops)
        check_sampling(fitted, self.backend.vocab_size)
        return fitted


@asynccontextmanager
async def start_pipeline(config: EngineConfig) -> AsyncIterator[Pipeline]:
    """`config.model` is a folder. The engine, the media workers and the tokenizer all load at once."""
    folder = Path(config.model)
    reads_media = FAMILIES[read_model_type(folder)] is not None
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(LocalBackend.start(config))
        workers = await stack.enter_async_context(MediaWorkers())
        if reads_media:
            workers.start()
        checkpoint = await asyncio.to_thread(load_checkpoint, folder)
        if reads_media:
            await workers.ready()
        await backend.ready()
        yield Pipeline(checkpoint, MediaLibrary(config.model, checkpoint.family, workers), backend)
