"""Replace a layer's operators by their fused forms, and compare each with the torch form on the device."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveal_engine.kernels.cuda import rows, tower
from foveal_engine.kernels.cuda.check import expect_close
from foveal_engine.kernels.device import Placement, check_device, has_tensor_cores
from foveal_engine.kernels.linear import TorchLinear
from foveal_engine.layers.activation import Activation
from foveal_engine.layers.attention import TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext, Operator, Segments, run_branch
from foveal_engine.layers.experts import Experts
from foveal_engine.layers.fused import (
    AddingProduct,
    FusedGate,
    FusedNorm,
    FusedProduct,
    FusedRotate,
    FusedTowerAttention,
    GeluProduct,
)
from foveal_engine.layers.joins import Side
from foveal_engine.layers.linear import FastLinear
from foveal_engine.layers.norm import HeadNorm, Norm
from foveal_engine.layers.recurrent import DeltaRule
from foveal_engine.layers.rotary import Rotate

logger = logging.getLogger(__name__)

# The rows on which an operator is compared, where three would not reach all of its kernel.
_SEGMENTS = {FusedProduct: [Segments(1, 1)], FusedTowerAttention: [Segments(5, 2), Segments(140, 1)]}


class Fuser:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._has_failed = placement, False

    def layer(self, branches: Sequence[Branch], width: int) -> list[Branch] | None:
        """If a kernel is missing or wrong, warn and return `None`, for this layer and all later ones."""
        if self._has_failed:
            return None
        try:
            fused = [self._branch(branch, width) for branch in branches]
        except Exception as error:
            check_device(self._placement.device)
            logger.warning("serving will be slower, without fused operators: %r", error)
            self._has_failed = True
            return None
        is_tower = any(isinstance(operator, TowerAttention) for operator in branches[0])
        return fused if is_tower else list(map(_adding, fused))

    def _branch(self, branch: Branch, hidden_width: int) -> Branch:
        fused, width, left = [], hidden_width, list(branch)
        while left:
            count, operator = self._first(left, hidden_width)
            plain, left = left[:count], left[count:]
            if type(operator) is not type(plain[0]):
                self._compare(operator, plain, width)
            fused.append(operator)
            width = operator.width_after(width)
        return fused

    def _first(self, operators: Branch, hidden_width: int) -> tuple[int, Operator]:
        """How many operators the first fused one stands for, and that one."""
        match operators:
            case [Norm() as norm, *_]:
                return 1, FusedNorm(**vars(norm))
            case [HeadNorm() as norms, Rotate() as rotate, *_] if turn := _turn(rotate, norms):
                return 2, FusedRotate(rotate.heads, rotate.rotary, turn)
            case [Rotate() as rotate, *_] if turn := _turn(rotate):
                return 1, FusedRotate(rotate.heads, rotate.rotary, turn)
            case [Activation(name, gated=True), *_] if name in rows.ACTIVATIONS:
                return 1, FusedGate(name, gated=True)
            case [FastLinear(TorchLinear(weight=weight, bias=bias)), *others]:
                is_gelu = bool(others) and others[0] == Activation("gelu_pytorch_tanh")
                if is_gelu and bias is not None and weight.itemsize == 2:  # too coarse for float32
                    return 2, GeluProduct(weight, bias, operators[:2])
                bias = None if bias is None else bias.contiguous()
                return 1, FusedProduct(weight.contiguous(), bias, operators[:1])
            case [TowerAttention() as attention, *_] if attention.heads.size <= tower.MOST_SIZE:
                if has_tensor_cores(self._placement.device):
                    return 1, FusedTowerAttention(**vars(attention))
            case [Side() as side, *_]:
                return 1, replace(side, branch=self._branch(side.branch, hidden_width))
            case [(Experts() | DeltaRule()) as holder, *_]:
                self._compare(norm := FusedNorm(**vars(holder.norm)), [holder.norm], len(norm.weight))
                return 1, replace(holder, norm=norm)
        return 1, operators[0]

    def _compare(self, fused: Operator, plain: Branch, width: int) -> None:
        device, segments = self._placement.device, _SEGMENTS.get(type(fused), [Segments(3, 1)])
        count, generator = sum(length * number for length, number in segments), torch.Generator(device)
        x = torch.randn(count, width, generator=generator, device=device).to(self._placement.dtype)
        positions = torch.arange(3 * count, device=device).view(3, count)

        def result(branch: Branch) -> Tensor:
            return run_branch(branch, ForwardContext(None, positions, segments, segments, hidden=x.clone()))

        got, expected = result([fused]), result(plain).float()
        size = (expected.abs().max() / 4).clamp(min=1e-3)  # real weights have any size
        expect_close(type(fused).__name__, (got / size).to(got.dtype), expected / size)


def _turn(rotate: Rotate, norms: HeadNorm | None = None) -> rows.Turn | None:
    heads = rotate.heads
    turn = rows.Turn(heads.query + heads.kv, heads.size, rotate.rotary.in_pairs)
    if heads.size % 2:
        return None
    if norms is None:
        return turn
    runs = norms.runs()
    gains = torch.cat([norm.weight.float().expand(count, -1) for norm, _, count in runs])
    are_alike = all(norm.bias is None and norm.eps == norms.query.eps for norm, _, _ in runs)
    are_adjacent = len(gains) == sum(runs[-1][1:])
    return replace(turn, gains=gains, eps=norms.query.eps) if are_alike and are_adjacent else None


def _adding(branch: Branch) -> Branch:
    match branch:
        case [_, *_, FusedProduct(weight, None, unfused)]:
            return [*branch[:-1], AddingProduct(weight, None, unfused)]
    return branch
