"""Refuse a bad grammar before the engine sees it. The compiler can crash, so a subprocess tries it first."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

from cachetools import LRUCache

from foveal.errors import EngineError, bad_request
from foveal.inputs.grammars import trial
from foveal.runtime.fork_server import ForkError, ForkServer
from foveal.runtime.tasks import SharedWork
from foveal_shared.constraints import Grammar
from foveal_shared.fairness import FairSlots
from foveal_shared.keys import digest

_REMEMBERED = 4096
_FORK_SECONDS = 10
_DEADLINE_SECONDS = 30  # for a frozen process; one that runs reaches its CPU limit first


class GrammarCheck:
    """Its fork server starts with the first grammar, so a server that gets none pays nothing."""

    def __init__(self, cores: int) -> None:
        self._passed: LRUCache[bytes, bool] = LRUCache(_REMEMBERED)
        self._checks: SharedWork[list[str | None]] = SharedWork()
        self._slots = FairSlots(min(max(cores // 2, 1), 4))
        self._fork_server = ForkServer(trial.__name__, {}, _FORK_SECONDS)

    def close(self) -> None:
        self._fork_server.close()

    async def check(self, grammars: Iterable[Grammar], tenant: bytes) -> None:
        """Raise a `RequestError` that names the field of the first grammar that cannot be compiled."""
        keyed = ((digest(tenant, grammar.lark.encode()), grammar) for grammar in grammars)
        if not (new := {key: grammar for key, grammar in keyed if not self._passed.get(key)}):
            return
        errors = await self._checks.run(tuple(new), lambda: self._compile([g.lark for g in new.values()]))
        for number, (key, grammar) in enumerate(new.items()):
            if number == len(errors):
                problem = f"compiling it takes more than {trial.CPU_SECONDS} s, or too much memory or depth"
                raise bad_request(grammar.field, f"is too complex: {problem}")
            if error := errors[number]:
                raise bad_request(grammar.field, error)
            self._passed[key] = True

    async def _compile(self, larks: Sequence[str]) -> list[str | None]:
        """Return each grammar's error or `None`. The list ends early at one that killed the process."""
        errors: list[str | None] = []
        try:
            async with self._slots.hold(sum(map(len, larks))), asyncio.timeout(_DEADLINE_SECONDS):
                with closing(await self._fork_server.fork(larks)) as child, suppress(ConnectionError):
                    for _ in larks:
                        errors.append(await child.receive(str | None))
        except ForkError as error:
            raise EngineError(f"the process that compiles grammars cannot start: it {error}", 503) from error
        except TimeoutError:
            raise EngineError("the process that compiles grammars did not answer", 503) from None
        return errors
