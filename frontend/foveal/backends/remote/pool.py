"""Choose a remote worker: one that can carry the request, serves now, and preferably has seen its media."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence

from foveal.backends.remote.address import Address
from foveal.backends.remote.dialect import Attempt
from foveal.backends.remote.worker import RemoteWorker
from foveal.backends.router import Router, placeholder_units, prefix_hashes
from foveal.errors import EngineError, RequestError
from foveal.models.checkpoint import Checkpoint
from foveal_shared.config import EngineConfig


class Pool:
    def __init__(self, addresses: Sequence[Address], checkpoint: Checkpoint, config: EngineConfig) -> None:
        self.workers = [RemoteWorker(address, checkpoint, config, self._on_change) for address in addresses]
        self._router: Router[RemoteWorker] = Router(config.max_num_seqs)
        self._patience = config.stall_timeout
        self._changed = asyncio.Event()

    async def choose(
        self, attempt: Attempt, refusals: Mapping[str, RequestError], busy: Collection[RemoteWorker]
    ) -> RemoteWorker:
        """Choose a worker, waiting while all that could take the attempt are down. `busy` ones come last.

        Raises the first worker's `RequestError` if none could take it, and `EngineError` if none comes back.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not (serving := [w for w in self._able(attempt, refusals) if w.serves]):
                    await self.changed()
            loads = {w: w.load for w in [w for w in serving if w not in busy] or serving}
            if len(self.workers) == 1:
                return serving[0]
            prompt = attempt.prompt
            # Remote workers cache whole items, so the units' own keys are not needed.
            units = [unit for item in prompt.items for unit in placeholder_units(item)]
            return self._router.choose(prefix_hashes(prompt.scope, prompt.tokens, prompt.spans, units), loads)
        raise EngineError(f"no worker that can take this request has served for {self._patience:g} s", 503)

    async def changed(self) -> None:
        """Wait until a worker has come, gone or changed."""
        await self._changed.wait()

    def _able(self, attempt: Attempt, refusals: Mapping[str, RequestError]) -> list[RemoteWorker]:
        able, errors = [], list(refusals.values())
        for worker in (w for w in self.workers if w.address.kind not in refusals):
            try:
                worker.dialect.check(attempt)
                able.append(worker)
            except RequestError as error:
                errors.append(error)
        if not able:
            raise errors[0]
        return able

    def _on_change(self) -> None:
        for worker in self.workers:
            if not worker.serves:
                self._router.forget(worker)
        self._changed.set()
        self._changed = asyncio.Event()
