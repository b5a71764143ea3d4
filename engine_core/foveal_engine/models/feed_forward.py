"""The feed-forward parts that decoders and towers share: a plain MLP, a gated one, and experts."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal_engine.layers import Activation, Experts, Linear, Norm
from foveal_engine.layers.base import Branch
from foveal_engine.layers.stored import FLOATS, StoredWeight
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.weights import Weights

_STACKS = ("gate_up_proj", "down_proj")


def mlp(tensors: Weights, first: str, activation: str, second: str) -> Branch:
    return [tensors.linear(first), Activation(activation), tensors.linear(second)]


def gated_mlp(tensors: Weights, activation: str) -> tuple[Linear, Activation, Linear]:
    return (
        tensors.linear("gate_proj", "up_proj"),
        Activation(activation, gated=True),
        tensors.linear("down_proj"),
    )


def mixture(tensors: Weights, norm: Norm, text: ModelConfig, normalizes: bool = True) -> Branch:
    """Qwen's router and experts, with the shared one if there is one."""
    router, shared = tensors.linear("gate"), None
    scales = torch.ones(router.weight.shape[0], device=tensors.placement.device)
    if getattr(text, "shared_expert_intermediate_size", 0):
        up, _, down = gated_mlp(tensors.under("shared_expert"), text.hidden_act)
        router, shared = tensors.linear("gate", "shared_expert_gate"), (up, down)
    routed = experts(tensors.under("experts"), norm, text.hidden_act, scales, text.num_experts_per_tok)
    return [norm, replace(router, exact=True), replace(routed, shared=shared, normalizes=normalizes)]


def experts(tensors: Weights, norm: Norm, activation: str, scales: Tensor, top: int) -> Experts:
    """Read experts that are stored one by one, or in stacks."""
    if "gate_up_proj" not in tensors:
        each = range(len(scales))
        up = tensors.matrix(*(f"{index}.{part}_proj.weight" for index in each for part in ("gate", "up")))
        down = tensors.matrix(*(f"{index}.down_proj.weight" for index in each))
    else:
        # Qwen3-VL's published stacks are `[experts, inputs, outputs]`. Only their shapes tell.
        (_, doubled, _), (_, width, middle) = map(tensors.shape, _STACKS)
        is_transposed = width != norm.weight.numel() or doubled != 2 * middle
        up, down = (_transposed(tensors, name) if is_transposed else tensors.matrix(name) for name in _STACKS)
    first, second = Linear(up, name="gate_up_proj"), Linear(down, name="down_proj")
    return Experts(norm, first, Activation(activation, gated=True), second, scales, top)


def _transposed(tensors: Weights, name: str) -> StoredWeight:
    """A stack whose matrices are each transposed."""
    stack, (count, inputs, outputs) = tensors.matrix(name), tensors.shape(name)

    def read(expert: int, rows: slice | Tensor) -> FloatWeight:
        matrix = stack.outputs(slice(expert * inputs, (expert + 1) * inputs)).floats(tensors.placement.dtype)
        return FloatWeight(matrix.T[rows].contiguous())

    return StoredWeight.joined(
        StoredWeight.of(outputs, inputs, FLOATS, partial(read, e)) for e in range(count)
    )
