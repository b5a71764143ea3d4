"""Compare the Triton kernels for quantised weights with torch, on a part of each weight as it is loaded."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from foveal_engine.kernels.cuda import experts
from foveal_engine.kernels.cuda.check import expect_close
from foveal_engine.kernels.cuda.grouped import FEW_ROWS, MANY_ROWS, TritonLinear
from foveal_engine.kernels.device import Placement, check_device
from foveal_engine.kernels.grouped import GroupedWeight
from foveal_engine.kernels.specs import ExpertsSpec, Stack

logger = logging.getLogger(__name__)

_OUTPUTS = 72  # more than a tile has


def checked_product(weight: GroupedWeight, bias: Tensor | None, placement: Placement) -> TritonLinear | None:
    """If the kernel is missing or wrong, warn and return `None`."""

    def compare() -> None:
        part = weight.outputs(slice(_OUTPUTS))
        for rows in (FEW_ROWS, FEW_ROWS + 1, MANY_ROWS, MANY_ROWS + 1):  # each way of multiplying
            x = _rows(rows, weight.inputs, placement)
            _expect("a quantised product", TritonLinear(part)(x), x.float() @ part.floats(torch.float32).T)

    return TritonLinear(weight, bias) if _passes(compare, placement) else None


def reads_experts(spec: ExpertsSpec, up: Stack, down: Stack, placement: Placement) -> bool:
    """Whether the kernel is right on the first experts. If not, it warns."""

    def compare() -> None:
        first = _outputs(up, spec.top * 2 * spec.middle), _outputs(down, spec.top * spec.width)
        ups, downs = (_floats(part).unflatten(0, (spec.top, -1)) for part in first)
        for rows in (3, experts.FEW_ROWS + 1):
            x = _rows(rows, spec.width, placement)
            chosen = torch.arange(spec.top, device=x.device).expand(rows, -1)
            gates, values = (x.float() @ ups.mT).chunk(2, 2)
            expected = (spec.activate(gates) * values @ downs.mT).sum(0)
            got = experts.mix(x, chosen, torch.ones_like(chosen).float(), *first, spec.activation)
            _expect("the sum of quantised experts", got, expected)

    return _passes(compare, placement)


def _passes(compare: Callable[[], None], placement: Placement) -> bool:
    try:
        compare()
    except Exception as error:
        check_device(placement.device)
        _warn_once(repr(error).partition(" by ")[0])
        return False
    return True


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning(
        "serving will be slower, since Triton's kernel cannot read the quantised weights: %s", cause
    )


def _expect(name: str, got: Tensor, expected: Tensor) -> None:
    """Real weights have any size, so the tolerance follows the results'."""
    size = expected.square().mean().sqrt().clamp(min=torch.finfo(got.dtype).tiny * 2**10)
    expect_close(name, (got / size).to(got.dtype), expected / size)


def _rows(rows: int, width: int, placement: Placement) -> Tensor:
    values = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
    return values.to(placement.device, placement.dtype)


def _outputs(stack: Stack, count: int) -> Stack:
    return stack.outputs(slice(count)) if isinstance(stack, GroupedWeight) else stack[:count]


def _floats(stack: Stack) -> Tensor:
    return stack.floats(torch.float32) if isinstance(stack, GroupedWeight) else stack.float()
