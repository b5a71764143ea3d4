"""`AsyncLLM`: stream answers to an asyncio program."""

import asyncio
import concurrent.futures
import contextlib
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.prompt import Prompt
from foveal.llm.arguments import reading
from foveal.llm.background import BackgroundPipeline
from foveal.llm.lora import LoRARequest
from foveal.llm.params import SamplingParams
from foveal.llm.prompts import read_prompt
from foveal.llm.results import RequestOutput, aborted, answer
from foveal.media.resolver import OptionResolver
from foveal.pipeline.pipeline import Pipeline
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader


class AsyncLLM:
    """Like `LLM`, but it loads in the background: `async with`, or the first request, waits for that."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        with reading() as reader:
            self._background = BackgroundPipeline(reader, {"model": model, **settings})
            self._shutdown = weakref.finalize(self, self._background.close)
        self._pipeline: Pipeline | None = None
        self._open: dict[str, concurrent.futures.Future[RequestOutput]] = {}

    async def __aenter__(self) -> Self:
        try:
            await self._ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.shutdown)

    def shutdown(self) -> None:
        self._shutdown()

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the answer so far, until it is `finished`. Leaving the iterator aborts the request."""
        return self._stream(
            lambda r, options: read_prompt(r, options, prompt, "prompt"),
            sampling_params,
            request_id,
            lora_request,
        )

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **fields: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for one conversation given as over HTTP."""

        def read(reader: Reader, options: OptionResolver) -> Prompt:
            return read_chat(reader, options, reader.read(ChatFields, fields | {"messages": messages}))

        return self._stream(read, sampling_params, request_id, lora_request)

    async def abort(self, request_id: str) -> None:
        """Abort a request and end its iterator. It is harmless for a request that has ended."""
        if running := self._open.get(request_id):
            running.cancel()

    async def _ready(self) -> Pipeline:
        self._background.check_process()
        pipeline = await asyncio.wrap_future(self._background.started)
        if self._pipeline is None:
            self._pipeline = pipeline
            with reading() as reader:
                reader.unknown += pipeline.options.unknown
        return pipeline

    async def _stream(
        self,
        read: Callable[[Reader, OptionResolver], Prompt],
        given: SamplingParams | None,
        request_id: str | None,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        pipeline = self._pipeline or await self._ready()
        adapter = (
            await asyncio.to_thread(self._background.loras.read, pipeline.adapters, lora) if lora else None
        )
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._open:
            raise bad_request(
                "request_id", f"{quoted(request_id)} belongs to a request that is still running"
            )
        with reading() as reader:
            prompt, params = read(reader, pipeline.options), self._background.params(reader, given)
        latest = _Latest()
        future = self._open[request_id] = self._background.submit(
            lambda: answer(pipeline, request_id, replace(prompt, adapter=adapter), params, latest.post)
        )
        future.add_done_callback(lambda _: latest.post(None))
        try:
            output = None
            while newer := await latest.take():
                if output is None:
                    with reading() as reader:
                        reader.notes += newer.warnings
                yield (output := newer)
            if not future.cancelled():
                future.result()
            elif output and not output.finished:
                yield aborted(output)
        finally:
            future.cancel()
            del self._open[request_id]


class _Latest:
    """Passes the newest output from the pipeline's thread to the caller's loop. A slow reader skips some."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._output: RequestOutput | None = None
        self._ended = False

    def post(self, output: RequestOutput | None) -> None:
        """Hand over an output, or `None` to end the stream."""
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(self._receive, output)

    async def take(self) -> RequestOutput | None:
        if not self._ended:
            await self._changed.wait()
            self._changed.clear()
        output, self._output = self._output, None
        return output

    def _receive(self, output: RequestOutput | None) -> None:
        self._output, self._ended = output or self._output, self._ended or output is None
        self._changed.set()
