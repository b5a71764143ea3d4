"""Turn operators into layers that run by the fastest path on the device."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement, cpu_has_amx, cpu_has_bf16
from foveal_engine.kernels.native import Kernel, load_kernel
from foveal_engine.layers.base import Branch, ForwardContext, Layer, Operator, run_branch
from foveal_engine.layers.clipped import Clipped
from foveal_engine.layers.experts import Experts
from foveal_engine.layers.joins import Side
from foveal_engine.layers.linear import Linear, Product, fastest_product
from foveal_engine.layers.native import NativeLayer
from foveal_engine.layers.tower import NativeTowerLayer, TorchTowerLayer, TowerLayer
from foveal_engine.layers.translation import NoNativeForm
from foveal_engine.layers.weight import Int8Weight

T = TypeVar("T")


class TorchLayer:
    """A layer that calls its operators one by one, on any device."""

    def __init__(self, branches: Sequence[Branch], scale: float = 1) -> None:
        self._branches, self._scale = branches, scale

    def __call__(self, hidden: Tensor, context: ForwardContext) -> None:
        context.hidden = hidden
        for branch in self._branches:
            hidden += run_branch(branch, context)
        if self._scale != 1:
            hidden *= self._scale


@dataclass(frozen=True)
class _FastLinear:
    """A linear map that has let go of its weight, which the product holds in its own layout."""

    product: Product
    outputs: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.product(x)

    def width_after(self, width: int) -> int:
        return self.outputs


class LayerBuilder:
    """Builds a model's layers, and counts the paths that it chose, for the log."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._kernel = _kernel_for(placement)
        self._in_bfloat16 = placement.dtype is torch.bfloat16 and cpu_has_bf16()
        self._layers: Counter[str] = Counter()
        self._products: Counter[str] = Counter()

    def __str__(self) -> str:
        products = " and ".join(
            f"{count} matrices through {path}" for path, count in self._products.most_common()
        )
        return ", ".join([*(f"{count} {path}" for path, count in self._layers.items()), products])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations between layers."""
        return torch.float32 if self._kernel else self._placement.dtype

    def product(self, linear: Linear) -> Product:
        """Make a linear map that runs by itself."""
        path, product = fastest_product(linear, self._placement)
        self._products[path] += 1
        return product

    def layer(self, name: str, width: int, branches: Sequence[Branch], scale: float = 1) -> Layer:
        """Make a layer that adds each branch's result to the hidden state in turn, and then scales that."""
        native: Callable[..., Layer] = partial(NativeLayer, scale=scale)
        in_torch: Callable[..., Layer] = partial(TorchLayer, scale=scale)
        return self._fastest(name, width, branches, native, in_torch)

    def tower_layer(self, name: str, width: int, branches: Sequence[Branch]) -> TowerLayer:
        """Make a layer whose first branch has a `TowerAttention`."""
        return self._fastest(name, width, branches, NativeTowerLayer, TorchTowerLayer)

    def chain(self, name: str, width: int, operators: Branch) -> tuple[Branch, int]:
        """Make operators ready to run one by one, outside a layer. Also returns the width that they give."""
        with _fitting(name):
            for operator in operators:
                width = operator.width_after(width)
        return _mapped(self._fast, operators), width

    def _fastest(
        self,
        name: str,
        width: int,
        branches: Sequence[Branch],
        native: Callable[[Sequence[Branch], int, Kernel, bool], T],
        in_torch: Callable[[Sequence[Branch]], T],
    ) -> T:
        _check_widths(name, width, branches)
        if self._placement.quantization:
            branches = [_mapped(_in_int8, branch) for branch in branches]
        if self._kernel:
            with contextlib.suppress(NoNativeForm):
                layer = native(branches, width, self._kernel, self._in_bfloat16)
                floats = "bfloat16" if self._in_bfloat16 else "float32"
                self._layers[f"native layers in {self._placement.quantization or floats}"] += 1
                return layer
        self._layers["layers of torch operators"] += 1
        return in_torch([_mapped(self._fast, branch) for branch in branches])

    def _fast(self, operator: Operator) -> Operator:
        if isinstance(operator, Linear):
            return _FastLinear(self.product(operator), operator.weight.shape[0])
        return operator


def _mapped(change: Callable[[Operator], Operator], branch: Branch) -> Branch:
    """Change each operator, and those that it holds."""

    def changed(operator: Operator) -> Operator:
        if isinstance(operator, Side):
            return replace(operator, branch=_mapped(change, operator.branch))
        if isinstance(operator, Clipped):
            return replace(operator, linears=_mapped(change, operator.linears))
        return change(operator)

    return list(map(changed, branch))


def _check_widths(name: str, width: int, branches: Sequence[Branch]) -> None:
    """Native code trusts every shape, and a checkpoint's tensors may contradict its configuration."""

    def check(branch: Branch, wanted: int) -> None:
        reached = width
        for operator in branch:
            if isinstance(operator, Side):
                check(operator.branch, reached)
            elif isinstance(operator, Experts):
                operator.norm.width_after(width)
            reached = operator.width_after(reached)
        if reached != wanted:
            raise ValueError(f"{reached} values cannot be added to a hidden state of {wanted}")

    with _fitting(name):
        for branch in branches:
            check(branch, width)


@contextlib.contextmanager
def _fitting(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the tensors of {name} do not fit the configuration: {error}") from error


def _in_int8(operator: Operator) -> Operator:
    if isinstance(operator, Experts):
        shared = operator.shared and (_rounded(operator.shared[0]), _rounded(operator.shared[1]))
        return replace(operator, up=_rounded(operator.up), down=_rounded(operator.down), shared=shared)
    return _rounded(operator) if isinstance(operator, Linear) and not operator.exact else operator


def _rounded(linear: Linear) -> Linear:
    return replace(linear, weight=Int8Weight.nearest(linear.weight))


def _kernel_for(placement: Placement) -> Kernel | None:
    on_cpu, dtype = placement.device.type == "cpu", placement.dtype
    if not placement.quantization:
        # oneDNN can use AMX's matrix unit, which the native kernel cannot.
        suits = dtype is torch.float32 or (dtype is torch.bfloat16 and not cpu_has_amx())
        return load_kernel() if on_cpu and suits else None
    if not on_cpu:
        raise ValueError("--quantization int8 runs only on the CPU; leave it out, or add --device cpu")
    if dtype is torch.float16:
        raise ValueError("--quantization int8 needs --dtype auto, float32 or bfloat16, not float16")
    if (kernel := load_kernel()) is None:
        raise ValueError("--quantization int8 needs a CPU with AVX2, and a C compiler")
    return kernel
