"""An engine that breaks on request, for the drill. No other engine imports this module."""

import faulthandler
import resource
import signal
import threading
from dataclasses import replace

from torch import Tensor

from foveal_engine.scheduler.batch import Batch
from foveal_engine.scheduler.cache.pool import blocks_for
from foveal_engine.worker.runner import Runner, Step
from foveal_engine.worker.sizing import Sizes

_CONTEXTS = 2
_ENCODER_ROWS = 256
_STATE_SLOTS = 24


class FaultyRunner(Runner):
    """Segfaults or hangs in the step that would draw a token for a request with `fault` in `extra_args`."""

    def launch(self, batch: Batch, tokens: Tensor | None = None) -> Step:
        faults = [(c.draw.sampling.extra_args or {}).get("fault") for c in batch.chunks if c.draw]
        if "crash" in faults:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        if "hang" in faults:
            threading.Event().wait()
        return super().launch(batch, tokens)


def tighten(sizes: Sizes, row_bytes: int, groups: int) -> Sizes:
    """Make the caches so small that a few requests thrash them, whatever the model."""
    return replace(
        sizes,
        blocks=min(sizes.blocks, _CONTEXTS * groups * blocks_for(sizes.max_model_len)),
        encoder_bytes=min(sizes.encoder_bytes, _ENCODER_ROWS * row_bytes),
        state_slots=min(sizes.state_slots, _STATE_SLOTS),
    )
