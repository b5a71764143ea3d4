"""Run a small request before the engine says that it is ready.

A checkpoint can load without a fault and still fail in its first pass, as when its rotary sections do not
fit its heads. That must stop the start, and not fail every request.
"""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.models.loader import source_files
from foveal_engine.scheduler.batch import Batch, Chunk, Draw, Encode, Feed, Result
from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.scheduler.positions import Positions
from foveal_engine.worker.runner import Runner
from foveal_shared.architecture import takes_grids
from foveal_shared.disk_cache import cached_by_files
from foveal_shared.keys import UnitKey, digest, file_status
from foveal_shared.messages import Grid, Span, Unit
from foveal_shared.sampling import Pooling, SamplingParams
from foveal_shared.weights import weight_files

_ROWS = 4  # of a unit that are prefilled, so that the whole request fits one block
_GREEDY = SamplingParams(temperature=0, max_tokens=2, seed=0)


def try_model(runner: Runner, folder: Path, placement: Placement) -> None:
    """Encode a small unit, prefill its first rows between two tokens, and decode. Raises `ValueError`.

    It overwrites blocks and states, so no request may have run yet.
    """
    model, tokens = runner.model, [1] * (_ROWS + 2)
    draw = Draw(_GREEDY, 0, tokens, len(tokens))
    chunk = Chunk("", 0, tokens.copy(), [[block] for block in range(len(model.kv_shape.groups))], draw=draw)
    entry = _encoded(runner, folder, placement) if model.tower else None
    if model.has_two_towers:  # it draws no tokens
        _run(runner, Batch(chunks=[replace(chunk, draw=None, pool=Pooling())]))
    else:
        chunk = _with_unit(chunk, model, entry) if entry else chunk
        first = _run(runner, Batch(chunks=[replace(chunk, saves=[(chunk.end, 0)])]))
        tokens.append(first.samples[""].token)
        chunk = replace(chunk, start=chunk.end, tokens=tokens[-1:], feeds=(), axes=None)
        _run(runner, Batch(chunks=[replace(chunk, state=0, saves=[(1, 1)])]))
    runner.layers = 0


def _with_unit(chunk: Chunk, model: Model, entry: Entry) -> Chunk:
    assert model.tower
    if model.attends:
        return replace(chunk, context=entry)
    rows = min(entry.unit.rows, _ROWS)
    rope = {"rope_parameters": getattr(model.text, "rope_parameters", None)}
    grid = Grid(math.isqrt(rows)) if takes_grids(rope) or model.tower.has_grids else None
    shift, axes = Positions([Span(1, rows, 0, grid=grid)]).between(0, chunk.end)
    return replace(chunk, feeds=[Feed(entry, 0, 1, rows)], shift=shift, axes=axes)


def _encoded(runner: Runner, folder: Path, placement: Placement) -> Entry:
    """Encode a unit of each kind, and give the first.

    On a CPU one tile can take many seconds, so a success is remembered for as long as the code, the files
    and the placement stay the same. The decoder then gets rows of zeros.
    """
    entries: list[Entry] = []
    encode = partial(_encode_each_kind, runner, entries)
    weights = [file_status(path.stat()) for path in weight_files(folder)]
    if placement.device.type != "cpu" or not all(weights):
        encode()
    else:
        files = [*source_files(), *folder.glob("*config.json"), *folder.glob("*.py")]
        setting = (
            str(placement),
            runner.model.path,
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
        )
        key = digest(*map(str.encode, setting), *filter(None, weights))
        cached_by_files(type(None), sorted(files), encode, key)
    if entries:
        return entries[0]
    zeros = torch.zeros(runner.model.entry_shape(_ROWS), dtype=placement.dtype)
    return Entry(Unit(UnitKey(b""), _ROWS), zeros)


def _encode_each_kind(runner: Runner, entries: list[Entry]) -> None:
    model = runner.model
    assert model.tower
    for pixels in model.tower.small_units(_ROWS):
        entries.append(entry := Entry(pixels.unit, pixels))
        _run(runner, Batch(encodes=[Encode(entry, range(entry.work.stages))]))
        if (shape := tuple(entry.value.shape)) != (expected := model.entry_shape(pixels.unit.rows)):
            raise _cannot_run(f"the encoder gives the shape {shape}, and the decoder takes {expected}")
        if not entry.value.isfinite().all():
            raise _cannot_run("the encoder's rows are not finite; try a wider --dtype")


def _run(runner: Runner, batch: Batch) -> Result:
    log = logging.getLogger(Runner.__module__)
    log.disabled = True  # it would print a traceback before the start's own message
    try:
        result = runner.run(batch)
    finally:
        log.disabled = False
    for message in (*result.failed_entries.values(), *result.failed_requests.values()):
        raise _cannot_run(message)
    return result


def _cannot_run(cause: str) -> ValueError:
    return ValueError(f"this checkpoint loads, but a first request fails on it: {cause}")
