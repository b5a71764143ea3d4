"""`LLM`: answer one prompt or a list of them, and wait."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

from msgspec.structs import replace
from tqdm.auto import tqdm

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt
from foveal.llm.arguments import reading
from foveal.llm.background import BackgroundPipeline
from foveal.llm.lora import LoRARequest
from foveal.llm.params import SamplingParams
from foveal.llm.pooling import (
    PoolingParams,
    PoolingRequestOutput,
    embed_one,
    read_fields,
    read_input,
    read_side,
    score_one,
)
from foveal.llm.prompts import is_one_prompt, read_prompt
from foveal.llm.results import RequestOutput, answer
from foveal.pipeline.pooling import Pooler, PoolingOptions
from foveal.server.openai.embeddings import is_one_input
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from foveal.server.reading.pooling import paired
from foveal_shared.adapters import Adapter

Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Output = TypeVar("Output", RequestOutput, PoolingRequestOutput)


class _Job(NamedTuple, Generic[Output]):
    param: str  # the prompt's path, for errors
    run: Callable[[], Awaitable[Output]]


class LLM:
    """A model, run in a separate engine process. `settings` are the flags of `foveal serve`.

    Its processes end with the `with` block, at `shutdown()`, or when the object or the program does.
    A bad argument raises a `ValueError`. If some prompts of a list fail, the first one's error is raised.
    It has `outputs`, with `None` for each prompt that failed, and `errors`, by index.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._ids = map(str, itertools.count())
        with reading() as reader:
            self._background = BackgroundPipeline(reader, {"model": model, **settings})
            self._shutdown = weakref.finalize(self, self._background.close)
            try:
                self._pipeline = self._background.started.result()
            except BaseException:
                self.shutdown()
                raise
            reader.unknown += self._pipeline.options.unknown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        self._shutdown()

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Continue prompts: strings, lists of token ids, or dicts with `prompt` and `multi_modal_data`."""
        by_path = {"prompt": prompts} if is_one_prompt(prompts) else _numbered("prompts", prompts)
        with reading() as reader:
            read = [read_prompt(reader, self._pipeline.options, by_path[param], param) for param in by_path]
            jobs = self._jobs(reader, read, sampling_params, lora_request)
        return self._run(jobs, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, given as over HTTP, or a list of them.

        `fields` are those of a chat request that shape its prompt, such as `mm_processor_kwargs`.
        """
        several = isinstance(messages, list | tuple) and any(
            isinstance(m, list | tuple) for m in messages[:1]
        )
        by_path = _numbered("messages", messages) if several else {"messages": messages}
        with reading() as reader:
            chats = {
                param: reader.read(ChatFields, fields | {"messages": by_path[param]}) for param in by_path
            }
            read = [read_chat(reader, self._pipeline.options, chats[param], param) for param in chats]
            jobs = self._jobs(reader, read, sampling_params, lora_request)
        return self._run(jobs, use_tqdm)

    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Loras = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput]:
        """Embed each input: a prompt as for `generate`, or an input as for `/v1/embeddings`.

        `fields` are that route's, such as `prompt_name`.
        """
        is_one = is_one_input(prompts) if isinstance(prompts, list | tuple) else is_one_prompt(prompts)
        by_path = {"prompt": prompts} if is_one else _numbered("prompts", prompts)
        with reading() as reader:
            options, shared = read_fields(reader, pooling_params, fields)
            inputs = [read_input(reader, self._pipeline, shared, by_path[param], param) for param in by_path]
        poolers = self._poolers(options, lora_request, len(inputs))
        jobs = [
            _Job(param, partial(embed_one, self._pipeline, next(self._ids), pooler, given))
            for param, pooler, given in zip(by_path, poolers, inputs, strict=True)
        ]
        return self._run(jobs, use_tqdm)

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Loras = None,
        **fields: Any,
    ) -> list[PoolingRequestOutput]:
        """Score one query against every document, or a list of queries against one document each."""
        with reading() as reader:
            options, shared = read_fields(reader, pooling_params, fields)
            queries = read_side(reader, self._pipeline, shared, data_1, "data_1")
            documents = read_side(reader, self._pipeline, shared, data_2, "data_2")
        pairs = paired(queries, documents, "data_1")
        poolers = self._poolers(options, lora_request, len(pairs))
        jobs = [
            _Job(doc.settings.param, partial(score_one, self._pipeline, next(self._ids), pooler, query, doc))
            for pooler, (query, doc) in zip(poolers, pairs, strict=True)
        ]
        return self._run(jobs, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as transformers loads it."""
        from transformers import AutoTokenizer

        config = self._background.config
        return AutoTokenizer.from_pretrained(config.model, trust_remote_code=config.trust_remote_code)

    def _adapters(self, loras: Loras, count: int) -> list[Adapter | None]:
        each = _one_for_each("lora_request", loras, count)
        distinct = {id(given): given for given in each}  # each is read once, since that opens its files
        read = {key: self._background.loras.read(self._pipeline.adapters, distinct[key]) for key in distinct}
        return [read[id(given)] for given in each]

    def _poolers(self, options: PoolingOptions, loras: Loras, count: int) -> list[Pooler]:
        return [Pooler(self._pipeline, options, adapter) for adapter in self._adapters(loras, count)]

    def _jobs(
        self, reader: Reader, prompts: list[Prompt], params: Params, loras: Loras
    ) -> list[_Job[RequestOutput]]:
        each = _one_for_each("sampling_params", params, len(prompts))
        jobs: list[_Job[RequestOutput]] = []
        for prompt, given, adapter in zip(prompts, each, self._adapters(loras, len(prompts)), strict=True):
            prompt, sampling = replace(prompt, adapter=adapter), self._background.params(reader, given)
            run = partial(answer, self._pipeline, next(self._ids), prompt, sampling)
            jobs.append(_Job(prompt.param, run))
        return jobs

    def _run(self, jobs: Sequence[_Job[Output]], use_tqdm: Progress) -> list[Output]:
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        with make_bar(total=len(jobs), desc="Processed prompts", unit="prompt") as bar:
            future = self._background.submit(lambda: self._answer_all(jobs, bar.update))
            try:
                outputs = future.result()
            finally:
                future.cancel()  # after Ctrl-C, the engine stops and the model stays usable
        with reading() as reader:
            reader.notes += (warning for output in outputs for warning in output.warnings)
        return outputs

    async def _answer_all(self, jobs: Sequence[_Job[Output]], advance: Callable[[], object]) -> list[Output]:
        """Run `max_num_seqs` prompts at a time, to bound their media's memory. A failure stops no other."""
        slots = asyncio.Semaphore(self._background.config.max_num_seqs)

        async def in_turn(job: _Job[Output]) -> Output:
            async with slots:
                output = await job.run()
            advance()
            return output

        results = await asyncio.gather(*map(in_turn, jobs), return_exceptions=True)
        outputs = [None if isinstance(result, BaseException) else result for result in results]
        errors = {index: result for index, result in enumerate(results) if isinstance(result, BaseException)}
        for index, error in errors.items():
            param = jobs[index].param
            if len(jobs) > 1:
                if not str(error).startswith(param):
                    error.args = (f"{param}: {error}",)
                error.add_note(f"{len(errors)} of {len(jobs)} prompts failed; `outputs` has the others'")
            vars(error).update(outputs=outputs, errors=errors)
            raise error
        return list(filter(None, outputs))


def _one_for_each(name: str, given: object, count: int) -> Sequence[object]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise bad_request(name, f"has {len(each)} entries for {count} prompts")
    return each


def _numbered(name: str, values: Iterable[object]) -> dict[str, object]:
    return {f"{name}[{index}]": value for index, value in enumerate(values)}
