"""Hand each request to the scheduler with its logits processor.

A grammar is compiled on a thread first. Any other request goes straight to the scheduler.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from foveal_engine.scheduler.scheduler import Scheduler
from foveal_engine.structured.grammar import Grammars
from foveal_engine.structured.speech import OneOfProcessor, SpeechProcessor
from foveal_shared.client import Client, current_client
from foveal_shared.constraints import Grammar, OneOf, Speech
from foveal_shared.fairness import FairThreads
from foveal_shared.messages import Submit

_THREADS = 2


class GrammarCompiler:
    """`on_compiled` is awaited once a request with a grammar has reached the scheduler, or has failed."""

    def __init__(
        self, scheduler: Scheduler, vocab_size: int, on_compiled: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        self.grammars = Grammars(vocab_size)
        self._scheduler, self._on_compiled = scheduler, on_compiled
        self._threads = FairThreads(_THREADS, "grammar")
        self._compiling: dict[str, asyncio.Task[None]] = {}

    def submit(self, request_id: str, submit: Submit) -> None:
        self._cancel(request_id)
        match submit.sampling.constraint:
            case Grammar() as grammar:
                self._compiling[request_id] = asyncio.create_task(self._compile(request_id, submit, grammar))
            case OneOf() as rule:
                self._scheduler.add(request_id, submit, OneOfProcessor(rule))
            case Speech() as rules:
                self._scheduler.add(request_id, submit, SpeechProcessor(rules))
            case None:
                self._scheduler.add(request_id, submit)

    def abort(self, request_id: str) -> None:
        self._cancel(request_id)
        self._scheduler.abort(request_id)

    def _cancel(self, request_id: str) -> None:
        if task := self._compiling.pop(request_id, None):
            task.cancel()

    async def _compile(self, request_id: str, submit: Submit, grammar: Grammar) -> None:
        current_client.set(Client(submit.owner, submit.group))
        try:
            processor = await self._threads.run(
                self.grammars.processor, grammar.lark, submit.tenant, cost=len(grammar.lark)
            )
        except Exception as error:
            self._scheduler.fail(request_id, str(error), grammar.field)
        else:
            self._scheduler.add(request_id, submit, processor)
        del self._compiling[request_id]
        await self._on_compiled()
