"""Embed and score inputs. Each is a request for no tokens, which the engine answers with a vector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.inputs.pairs import DOCUMENT, QUERY
from foveal.inputs.prompt import PreparedPrompt, Prompt, Raw
from foveal.outputs.generation import Usage
from foveal.pipeline.pipeline import Pipeline
from foveal.runtime.admission import Reservation
from foveal_shared.adapters import Adapter
from foveal_shared.sampling import SamplingParams

Vector = NDArray[np.float32]

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # in sentence-transformers' order
_VALUE_BYTES = 48  # of memory, until the reply is sent


class PoolingOptions(Struct, frozen=True, kw_only=True):
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None  # -1 stands for the context
    instruction: str | None = None
    prompt_name: str | None = None


class Input(NamedTuple):
    """Text and media that the caller has put in no template."""

    parts: tuple[Part, ...]
    settings: Prompt  # gives its `param`, its tenant and the template's variables


class Pooled(NamedTuple):
    vectors: list[Vector]  # a score is a vector of one value
    prompts: list[PreparedPrompt]  # for each vector
    usage: Usage
    warnings: list[str]


class Pooler:
    """Runs one request's inputs. Raises `RequestError`."""

    def __init__(self, pipeline: Pipeline, options: PoolingOptions, adapter: Adapter | None = None) -> None:
        if (task := pipeline.checkpoint.task) is None:
            advice = "serve an embedder or a reranker, or add --runner pooling"
            raise RequestError(f"model: this one generates text, and gives no vectors; {advice}", "model")
        self._pipeline, self._task, self._options, self._adapter = pipeline, task, options, adapter
        self._activates = task.activates if options.use_activation is None else options.use_activation
        if options.use_activation is False and not pipeline.backend.gives_raw_vectors:
            raise bad_request("use_activation", "cannot be false with --backend, since the worker decides")
        self._instruction = options.instruction
        if (name := options.prompt_name) is not None:
            if options.instruction is not None:
                raise bad_request("prompt_name", "cannot be given together with instruction")
            if name not in task.prompts:
                known = ", ".join(task.prompts) or "none"
                raise bad_request("prompt_name", f"is {quoted(name)}, but this model's prompts are: {known}")
            self._instruction = task.prompts[name]
        limit, context = options.truncate_prompt_tokens, pipeline.backend.max_model_len
        if limit is not None and not (limit == -1 or 0 < limit <= context):
            raise bad_request("truncate_prompt_tokens", f"must be -1 or from 1 to {context}, but is {limit}")
        self._limit = context if limit == -1 else limit

    async def embed(self, reservation: Reservation, inputs: Sequence[Input | Prompt]) -> Pooled:
        """A `Prompt` is a whole chat, or is taken as it is."""
        if self._task.reranks:
            raise RequestError("model: this one is a reranker, and gives no vectors; use /v1/rerank", "model")
        pooled = await self._run(reservation, [self._prompt(given, self._instruction) for given in inputs])
        size, wanted = len(pooled.vectors[0]), self._options.dimensions
        if wanted is not None and wanted > size:
            raise bad_request("dimensions", f"is {wanted}, but this model's vectors have {size}")
        vectors = [vector[: wanted or self._task.dimensions] for vector in pooled.vectors]
        return pooled._replace(vectors=list(map(_normalized, vectors)) if self._activates else vectors)

    async def score(self, reservation: Reservation, pairs: Sequence[tuple[Input, Input]]) -> Pooled:
        """A reranker reads each pair. For an embedder, the score is the cosine of the two vectors."""
        if self._task.reranks:
            pooled = await self._run(reservation, [self._pair(*pair) for pair in pairs])
            odds = [logits[:1] - logits[1:].sum() for logits in pooled.vectors]
            return pooled._replace(vectors=list(map(_sigmoid, odds)) if self._activates else odds)
        named = self._task.prompts
        for_query = named.get("query") if self._instruction is None else self._instruction
        for_document = next((named[name] for name in _DOCUMENT_PROMPTS if name in named), None)
        prompts = {id(query): self._prompt(query, for_query) for query, _ in pairs}
        prompts |= {id(document): self._prompt(document, for_document) for _, document in pairs}
        pooled = await self._run(reservation, list(prompts.values()))
        vectors = {
            key: _normalized(v[: self._task.dimensions])
            for key, v in zip(prompts, pooled.vectors, strict=True)
        }
        prepared = dict(zip(prompts, pooled.prompts, strict=True))
        scores = [vectors[id(query)][None] @ vectors[id(document)] for query, document in pairs]
        return pooled._replace(vectors=scores, prompts=[prepared[id(document)] for _, document in pairs])

    def _prompt(self, given: Input | Prompt, instruction: str | None) -> Prompt:
        """Make the prompt of one input to embed. Without an `instruction`, the model's default is used."""
        if isinstance(given, Prompt) and _is_whole(given):
            if instruction:
                raise bad_request(given.param, "takes no instruction, since it is a whole prompt")
            instruction = ""
        elif instruction is None:
            instruction = self._task.default_prompt
        if isinstance(given, Input):
            return self._prompt_of_parts(given, instruction)
        if isinstance(chat := given.content, Raw):
            return given
        if self._task.takes_chats:
            return self._chat(given, chat.messages, instruction, chat.add_generation_prompt)
        parts = tuple(part for message in chat.messages for part in message.parts)
        return self._prompt_of_parts(Input(parts, given), instruction)

    def _prompt_of_parts(self, given: Input, instruction: str) -> Prompt:
        parts, settings = given
        if not any(parts):
            raise bad_request(settings.param, "is empty")
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts) and not self._task.uses_template:
            text = self._pipeline.checkpoint.tokenizer.escape(instruction + "\n".join(texts))
            adds_special_tokens = settings.add_special_tokens is not False
            return replace(settings, content=Raw(text), add_special_tokens=adds_special_tokens)
        return self._chat(settings, [Message("user", parts)], instruction, self._task.add_generation_prompt)

    def _pair(self, query: Input, document: Input) -> Prompt:
        """Templates take the instruction as a system message, or as a variable."""
        instruction = self._task.default_prompt if self._instruction is None else self._instruction
        messages = Message(QUERY, query.parts), Message(DOCUMENT, document.parts)
        variables = {"instruction": instruction} if instruction else {}
        return self._chat(
            document.settings, messages, instruction, self._task.add_generation_prompt, **variables
        )

    def _chat(
        self, settings: Prompt, messages: Sequence[Message], system: str, opens_answer: bool, **variables: str
    ) -> Prompt:
        chat = settings.content if isinstance(settings.content, Conversation) else Conversation(())
        if system and self._task.takes_chats:
            messages = Message("system", (system,)), *messages
        chat = replace(
            chat,
            messages=tuple(messages),
            add_generation_prompt=opens_answer,
            variables=self._task.variables | variables | chat.variables,
        )
        return replace(settings, content=chat)

    async def _run(self, reservation: Reservation, prompts: Sequence[Prompt]) -> Pooled:
        if self._limit:
            prompts = [await self._truncated(reservation, prompt, self._limit) for prompt in prompts]
        prompts = [replace(prompt, adapter=self._adapter) for prompt in prompts]
        params, vectors = SamplingParams(max_tokens=0, pooling=self._task.pooling), {}
        async with self._pipeline.generate(reservation, prompts, params) as generation:
            async for output in generation:
                assert output.vector is not None, "a choice that pools ends with its vector"
                vectors[output.index] = np.frombuffer(output.vector, np.float32)
                reservation.hold(len(vectors[output.index]) * _VALUE_BYTES)
        prepared = [choice.prompt for choice in generation.choices]
        warnings = [warning for prompt in prepared for warning in prompt.warnings]
        return Pooled([vectors[index] for index in range(len(prompts))], prepared, generation.usage, warnings)

    async def _truncated(self, reservation: Reservation, prompt: Prompt, limit: int) -> Prompt:
        """Cut the end of the last text. What a template or the tokenizer puts after that text stays."""
        if prompt.media:
            return prompt
        if prompt.ids is not None:
            return replace(prompt, content=Raw(prompt.ids[:limit]))
        most = self._pipeline.most_characters - 2
        prompt = _with_last_text(prompt, max(prompt.length - most, 0))
        if len(tokens := (await self._pipeline.prepare(reservation, prompt)).unexpanded) <= limit:
            return prompt
        # What follows the last text is the common ending of two prompts that differ only in that text's end.
        others = [
            await self._pipeline.prepare(reservation, _with_last_text(prompt, 0, w)) for w in (" a", " b")
        ]
        endings = (reversed(other.unexpanded) for other in others)
        closing = next((n for n, pair in enumerate(zip(*endings, strict=False)) if pair[0] != pair[1]), 0)
        if closing >= limit:
            raise bad_request(
                "truncate_prompt_tokens", f"is {limit}, but the prompt's end alone takes {closing}"
            )
        return replace(prompt, content=Raw(tokens[: limit - closing] + tokens[len(tokens) - closing :]))


def _is_whole(prompt: Prompt) -> bool:
    """Whether it has no place for an instruction: it is raw, or a chat with a system message."""
    return isinstance(prompt.content, Raw) or prompt.content.messages[0].role == "system"


def _with_last_text(prompt: Prompt, cut: int, added: str = "") -> Prompt:
    """Take so many characters from the end of the last text of a prompt without media, and add others."""

    def changed(text: object) -> str:
        return str(text)[: max(len(str(text)) - cut, 0)] + added

    if isinstance(chat := prompt.content, Raw):
        return replace(prompt, content=Raw(changed(chat.content)))
    *earlier, last = chat.messages
    *others, text = last.parts or ("",)
    return replace(
        prompt, content=replace(chat, messages=(*earlier, replace(last, parts=(*others, changed(text)))))
    )


def _normalized(vector: Vector) -> Vector:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _sigmoid(odds: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -odds), dtype=np.float32)
