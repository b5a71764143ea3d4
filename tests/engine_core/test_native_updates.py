"""LoRA in the native layers, against each row's merged weights in float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foveal_engine.kernels import native
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.layers import Activation, Linear
from foveal_engine.layers.base import ForwardContext
from foveal_engine.layers.linear import Packer
from foveal_engine.layers.lora import LoadedAdapter, RowAdapters, Site, Update
from foveal_engine.layers.native import NativeLayer
from foveal_engine.layers.weight import FloatWeight
from tests.engine_core.test_native_layers import kernel  # noqa: F401

pytestmark = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")

WIDTH, MIDDLE = 50, 37
SHAPES = {"gate": (MIDDLE, WIDTH), "up": (MIDDLE, WIDTH), "down": (WIDTH, MIDDLE)}


def random_updates(names, rank, has_gains=False):
    def update(outputs, inputs):
        gains = 1 + torch.randn(outputs) / 4 if has_gains else None
        return Update(
            torch.randn(rank, inputs) * inputs**-0.5, torch.randn(outputs, rank) * rank**-0.5, gains
        )

    return {name: update(*SHAPES[name]) for name in names}


def added_to(x, weights, updates):
    def product(name, x):
        weight = weights[name].double()
        if update := updates.get(name):
            weight = weight + update.up.double() @ update.down.double()
            weight = weight if update.gains is None else weight * update.gains[:, None]
        return weight @ x

    return product("down", torch.nn.functional.silu(product("gate", x.double())) * product("up", x.double()))


@pytest.mark.parametrize(("in_bfloat16", "error"), [(False, 2e-6), (True, 0.02)])
@settings(max_examples=20)
@given(runs=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 30)), min_size=1, max_size=8))
@example(runs=[(1, 1), (2, 1)] * 4)
def test_each_row_gets_its_own_adapter_whatever_its_neighbours(kernel, in_bfloat16, error, runs):  # noqa: F811
    torch.manual_seed(0)
    weights = {name: (torch.randn(shape) * shape[1] ** -0.5).bfloat16() for name, shape in SHAPES.items()}

    def linear(*names):
        site = Site(tuple((name, SHAPES[name][0]) for name in names), SHAPES[names[0]][1])
        return Linear(FloatWeight(torch.cat([weights[name] for name in names]).float()), site=site)

    packer = Packer(kernel, in_bfloat16, PackedCache())
    layer = NativeLayer([[linear("gate", "up"), Activation("silu", True), linear("down")]], WIDTH, packer)
    updates = [{}, *(random_updates(*a) for a in [(SHAPES, 5), (SHAPES, 5, True), (["up"], 1), (SHAPES, 19)])]
    loaded = [LoadedAdapter(each, packer.sites, torch.device("cpu")) if each else None for each in updates]
    chosen = [number for number, count in runs for _ in range(count)]
    before = torch.randn(len(chosen), WIDTH)

    def run(rows):
        hidden = before[rows].clone()
        layer(hidden, ForwardContext(adapters=RowAdapters([loaded[number] for number in chosen[rows]])))
        return hidden

    together = run(slice(None))
    for row, number in enumerate(chosen):
        expected = added_to(before[row], weights, updates[number])
        assert (together[row] - before[row] - expected).norm() <= error * expected.norm()
        assert torch.equal(run(slice(row, row + 1))[0], together[row])
