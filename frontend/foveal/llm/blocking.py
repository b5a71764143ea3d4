"""`LLM`: answer one prompt or a list of them, and wait."""

import asyncio
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

from tqdm.auto import tqdm

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt
from foveal.llm.arguments import reading
from foveal.llm.background import BackgroundPipeline
from foveal.llm.params import SamplingParams
from foveal.llm.prompts import is_one_prompt, read_prompt
from foveal.llm.results import RequestOutput, answer
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from foveal_shared import sampling

Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]
_Request = tuple[str, Prompt, sampling.SamplingParams]


class LLM:
    """A model, run in a separate engine process. `settings` are the flags of `foveal serve`.

    Its processes end with the `with` block, at `shutdown()`, or when the object or the program does.
    A bad argument raises a `ValueError`. If some prompts of a list fail, the first one's error is raised.
    It has `outputs`, with `None` for each prompt that failed, and `errors`, by index.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._ids = map(str, count())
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
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: Progress = True
    ) -> list[RequestOutput]:
        """Continue prompts: strings, lists of token ids, or dicts with `prompt` and `multi_modal_data`."""
        named = {"prompt": prompts} if is_one_prompt(prompts) else _numbered("prompts", prompts)
        with reading() as reader:
            read = [read_prompt(reader, self._pipeline.options, named[param], param) for param in named]
            requests = self._requests(reader, read, sampling_params)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, given as over HTTP, or a list of them.

        `fields` are those of a chat request that shape its prompt, such as `mm_processor_kwargs`.
        """
        several = isinstance(messages, list | tuple) and any(
            isinstance(m, list | tuple) for m in messages[:1]
        )
        named = _numbered("messages", messages) if several else {"messages": messages}
        with reading() as reader:
            chats = {param: reader.read(ChatFields, fields | {"messages": named[param]}) for param in named}
            read = [read_chat(reader, self._pipeline.options, chats[param], param) for param in chats]
            requests = self._requests(reader, read, sampling_params)
        return self._run(requests, use_tqdm)

    def _requests(self, reader: Reader, prompts: list[Prompt], params: Params) -> list[_Request]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise bad_request("sampling_params", f"has {len(each)} entries for {len(prompts)} prompts")
        return [
            (next(self._ids), prompt, self._background.params(reader, given))
            for prompt, given in zip(prompts, each, strict=True)
        ]

    def _run(self, requests: list[_Request], use_tqdm: Progress) -> list[RequestOutput]:
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        with make_bar(total=len(requests), desc="Processed prompts", unit="prompt") as bar:
            future = self._background.submit(lambda: self._answer_all(requests, bar.update))
            try:
                outputs = future.result()
            finally:
                future.cancel()  # after Ctrl-C, the engine stops and the model stays usable
        with reading() as reader:
            reader.notes += (warning for output in outputs for warning in output.warnings)
        return outputs

    async def _answer_all(
        self, requests: list[_Request], advance: Callable[[], object]
    ) -> list[RequestOutput]:
        """Run `max_num_seqs` prompts at a time, to bound their media's memory. A failure stops no other."""
        slots = asyncio.Semaphore(self._background.config.max_num_seqs)

        async def in_turn(request: _Request) -> RequestOutput:
            async with slots:
                output = await answer(self._pipeline, *request)
            advance()
            return output

        results = await asyncio.gather(*map(in_turn, requests), return_exceptions=True)
        outputs = [result if isinstance(result, RequestOutput) else None for result in results]
        errors = {index: result for index, result in enumerate(results) if isinstance(result, BaseException)}
        for index, error in errors.items():
            param = requests[index][1].param
            if len(requests) > 1:
                if not str(error).startswith(param):
                    error.args = (f"{param}: {error}",)
                error.add_note(f"{len(errors)} of {len(requests)} prompts failed; `outputs` has the others'")
            vars(error).update(outputs=outputs, errors=errors)
            raise error
        return list(filter(None, outputs))


def _numbered(name: str, values: Iterable[object]) -> dict[str, object]:
    return {f"{name}[{index}]": value for index, value in enumerate(values)}
