"""Before the generic family serves a model, compare what it would compute with the model's own forward pass.

A model may add positions, masks, features or scales of its own, which would silently change every answer.
"""

import torch
from torch import Tensor

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.models.base import Extras, Module
from foveal_engine.models.inputs import unpack
from foveal_engine.models.reference import ReferenceDecoder, run_layers
from foveal_engine.models.towers.generic import GenericTower
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.positions import Positions
from foveal_shared.architecture import takes_grids
from foveal_shared.messages import Grid, Span

# Errors relative to the logits. The first comparison runs the same kernels twice, and the second does not.
_SAME, _ALIKE_AT_16_BITS = 1e-3, 0.1


@torch.inference_mode()
def check_model(model: Module, tower: GenericTower, placement: Placement) -> None:
    """Raises if they differ. The model must still have its own attention."""
    inputs = unpack(tower.sample(160, 224, "Look at this: ", " What is it?"), placement)
    tokens = inputs["input_ids"][0]
    places = torch.arange(len(tokens), device=placement.device)
    expected = model(**inputs, use_cache=False).logits[0]

    hidden, is_row = model.get_input_embeddings()(tokens), tokens == tower.row_token
    deep = [torch.zeros_like(hidden) for _ in range(tower.depth)]
    rows = tower.encode(model, tower.sample(160, 224), placement)
    for into, part in zip((hidden, *deep), rows.chunk(1 + tower.depth, 1), strict=True):
        into[is_row] = part
    axes = _axes(model, inputs, is_row)
    rows = run_layers(model.get_decoder(), hidden, places if axes is None else axes, Extras(axes, deep))
    if not _close(model.get_output_embeddings()(rows), expected, _SAME):
        raise ValueError("it does more with an image than lay its rows into a causal prompt")

    decoder, pieces = ReferenceDecoder(model), []
    cache, tables = KVCache.for_one_request(decoder.kv_shape, len(tokens), placement)
    for piece in (slice(0, len(tokens) - 3), slice(len(tokens) - 3, None)):
        chunk = Chunk("", piece.start, tokens[piece].tolist(), tables)
        extras = Extras(None if axes is None else axes[:, piece], [part[piece] for part in deep])
        attention = PagedAttention(cache, [chunk])
        pieces.append(decoder.logits(decoder.forward(hidden[piece], attention, extras)))
    limit = _SAME if placement.dtype is torch.float32 else _ALIKE_AT_16_BITS
    if not _close(pieces[1], expected[-3:], limit):
        raise ValueError("its decoder needs more than keys and values to go on from a prompt")


def _axes(model: Module, inputs: dict[str, Tensor], is_row: Tensor) -> Tensor | None:
    """The rotary positions on three axes, as the frontend would lay them out."""
    if not takes_grids(model.config.to_dict()):
        return None
    (_, height, width), rows = inputs["image_grid_thw"][0].tolist(), int(is_row.sum())
    grid = Grid(round(width * (rows / (height * width)) ** 0.5))
    _, axes = Positions([Span(int(is_row.nonzero()[0]), rows, 0, grid=grid)]).between(0, len(is_row))
    return torch.as_tensor(axes, device=is_row.device)


def _close(ours: Tensor, expected: Tensor, limit: float) -> bool:
    ours, expected = ours.float(), expected.float()
    return bool((ours - expected).norm() <= limit * (expected - expected.mean(1, keepdim=True)).norm())
