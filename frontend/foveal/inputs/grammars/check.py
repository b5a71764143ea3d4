"""Refuse a caller's grammar before the engine sees it. Compiling is native code, so a subprocess tries it."""

import asyncio
import contextlib
import sys
from collections.abc import Iterable, Sequence
from subprocess import DEVNULL, PIPE

import msgspec
from cachetools import LRUCache

from foveal.errors import EngineError, bad_request
from foveal.inputs.grammars import trial
from foveal.runtime.tasks import SharedWork
from foveal_shared.constraints import Grammar
from foveal_shared.fairness import FairSlots
from foveal_shared.keys import digest

_REMEMBERED = 4096
_DEADLINE_SECONDS = 30  # for a process that is frozen; one that works meets its own limit first


class GrammarCheck:
    def __init__(self, cores: int) -> None:
        self._passed: LRUCache[bytes, bool] = LRUCache(_REMEMBERED)
        self._trials: SharedWork[list[bytes]] = SharedWork()
        self._slots = FairSlots(min(max(cores // 2, 1), 4))

    async def check(self, grammars: Iterable[Grammar], tenant: bytes) -> None:
        """Raises a `RequestError` that names the first one's field."""
        keyed = ((digest(tenant, grammar.lark.encode()), grammar) for grammar in grammars)
        if not (new := {key: grammar for key, grammar in keyed if not self._passed.get(key)}):
            return
        lines = await self._trials.run(tuple(new), lambda: self._try([own.lark for own in new.values()]))
        for number, (key, grammar) in enumerate(new.items()):
            if number == len(lines):
                problem = f"compiling it takes more than {trial.CPU_SECONDS} s, or too much memory or depth"
                raise bad_request(grammar.field, f"is too complex: {problem}")
            if lines[number]:
                raise bad_request(grammar.field, msgspec.json.decode(lines[number]))
            self._passed[key] = True

    async def _try(self, larks: Sequence[str]) -> list[bytes]:
        async with self._slots.hold(sum(map(len, larks))):
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", trial.__name__),
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the frontend
                )
            except OSError as error:
                raise EngineError(f"the process that compiles grammars cannot start: {error}", 503) from error
            output = b""
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DEADLINE_SECONDS):
                        output, _ = await process.communicate(msgspec.json.encode(larks))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
        if not output:
            raise EngineError("the process that compiles grammars did not answer", 503)
        return output.split(b"\n")[1:-1]
