"""Where layers of unlike widths lie in the KV cache."""

import pytest
import torch

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache, KVShape, KVSpec
from foveal_engine.scheduler.batch import Chunk

CPU = Placement(torch.device("cpu"), torch.float32)
SHAPES = {
    "Gemma 4 E2B": (*[KVSpec(1, 256, 512)] * 4, KVSpec(1, 512)) * 3,
    "Gemma 4 26B": (*[KVSpec(8, 256, 1024)] * 5, KVSpec(2, 512)) * 5,
    "no width divides another": (KVSpec(1, 12, 20), KVSpec(2, 10), KVSpec(1, 12, 20), KVSpec(1, 14)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_no_layer_overwrites_another(name):
    shape = KVShape(SHAPES[name])
    cache, tables = KVCache.for_one_request(shape, 16, CPU)
    blocks = [cache[layer].split(16)[tables[group][0]] for layer, (group, *_) in enumerate(cache.kinds)]
    for layer, block in enumerate(blocks):
        block.fill_(layer)
    assert [block.unique().tolist() for block in blocks] == [[layer] for layer in range(shape.layers)]
    assert {block.stride(0) for block in blocks} == {cache.slot_stride}
    assert cache.memory.nbytes == cache.blocks * shape.block_bytes(CPU.dtype)


@pytest.mark.parametrize(("name", "most"), [("Gemma 4 E2B", 1), ("Gemma 4 26B", 1.1)])
def test_published_shapes_waste_little_memory(name, most):
    shape = KVShape(SHAPES[name])
    assert len(shape.groups) * shape.block_width <= most * sum(spec.width for spec in shape.attention)


def test_a_layer_without_keys_of_its_own_attends_to_those_that_another_stored():
    torch.manual_seed(0)
    cache, tables = KVCache.for_one_request(KVShape(SHAPES["no width divides another"]), 9, CPU)
    attention = PagedAttention(cache, [Chunk("", 0, [0] * 9, tables)])
    first, second, stored = torch.randn(3, 9, 2, 12)
    attention(2, first, stored, 0.3)
    keys, values = stored.transpose(0, 1)[:, None].expand(2, 2, 9, 12)
    expected = torch.nn.functional.scaled_dot_product_attention(
        second.transpose(0, 1), keys, values, is_causal=True, scale=0.3
    )
    torch.testing.assert_close(attention(2, second, None, 0.3), expected.transpose(0, 1).flatten(1))
