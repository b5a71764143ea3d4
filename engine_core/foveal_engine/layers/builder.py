"""Turn operators into layers that run by the fastest path on the device."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.check_weights import reads_experts
from foveal_engine.kernels.device import Placement, cpu_has_amx, cpu_has_bf16
from foveal_engine.kernels.grouped import GroupedWeight
from foveal_engine.kernels.native import load_kernel
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.layers.base import Branch, ForwardContext, Layer, Operator, run_branch
from foveal_engine.layers.clipped import Clipped
from foveal_engine.layers.experts import Experts
from foveal_engine.layers.fusion import Fuser
from foveal_engine.layers.joins import Side
from foveal_engine.layers.linear import FastLinear, Linear, Packer, Product, fastest_product
from foveal_engine.layers.lora import Sites
from foveal_engine.layers.native import NativeLayer
from foveal_engine.layers.stored import Weight, as_stored, loaded
from foveal_engine.layers.table import Table
from foveal_engine.layers.tower import NativeTowerLayer, TorchTowerLayer, TowerLayer
from foveal_engine.layers.translation import NoNativeForm
from foveal_engine.layers.weight import FloatWeight, Int8Weight, LoadedWeight, nearest_groups

T = TypeVar("T")
AnOperator = TypeVar("AnOperator", bound=Operator)
Rounding = Callable[[LoadedWeight], LoadedWeight]

# What `--quantization` does to each part. At 4 bits a tower would see worse, and be no faster.
_DECODERS: dict[str | None, Rounding] = {"int8": Int8Weight.nearest, "int4": partial(nearest_groups, bits=4)}
_TOWERS: dict[str | None, Rounding] = {"int8": Int8Weight.nearest}
_VOCABULARIES: dict[str | None, Rounding] = {"int4": partial(nearest_groups, bits=6)}


class TorchLayer:
    """A layer that calls its operators one by one, on any device."""

    def __init__(self, branches: Sequence[Branch], scale: float = 1) -> None:
        self._branches, self._scale = branches, scale

    def __call__(self, hidden: Tensor, context: ForwardContext) -> None:
        context.hidden = hidden
        for branch in self._branches:
            if (result := run_branch(branch, context)) is not hidden:  # a fused branch has added it
                hidden += result
        if self._scale != 1:
            hidden *= self._scale


class LayerBuilder:
    """Builds a model's layers, and counts the paths that it chose, for the log."""

    def __init__(self, placement: Placement, cache: PackedCache | None = None) -> None:
        self._placement, self._cache = placement, cache or PackedCache()
        kernel = load_kernel() if placement.device.type == "cpu" else None
        self._in_bfloat16 = placement.dtype is torch.bfloat16 and cpu_has_bf16()
        self.sites = Sites()
        in_bytes = placement.quantization == "int8"
        self._packer = (
            Packer(kernel, self._in_bfloat16, self._cache, in_bytes, self.sites) if kernel else None
        )
        self._is_native = _runs_natively(placement, bool(kernel))
        self._fuser = Fuser(placement) if _fuses(placement) else None
        self._layers: Counter[str] = Counter()
        self._products: Counter[str] = Counter()

    def __str__(self) -> str:
        products = " and ".join(
            f"{count} matrices through {path}" for path, count in self._products.most_common()
        )
        return ", ".join([*(f"{count} {path}" for path, count in (+self._layers).items()), products])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations between layers."""
        return torch.float32 if self._is_native else self._placement.dtype

    @property
    def is_all_native(self) -> bool:
        return all(path.startswith("native") for path in self._layers)

    def product(self, linear: Linear) -> Product:
        """Make a linear map that runs by itself."""
        chosen = [fastest_product(run, self._placement, self._packer) for run in linear.runs()]
        self._products.update(path for path, _ in chosen)
        products = [product for _, product in chosen]
        return products[0] if len(products) == 1 else lambda x: torch.cat([part(x) for part in products], 1)

    def operator(self, linear: Linear) -> FastLinear:
        """Make a linear map that runs by itself, and that adapters can change."""
        if linear.site:
            self.sites.in_torch.append(linear.site)
        return FastLinear(self.product(linear), linear.weight.shape[0], linear.site, linear.bias)

    def head(self, linear: Linear) -> Product:
        return self.product(self._rounded(_VOCABULARIES, linear))

    def table(self, weight: Weight) -> Table:
        return Table(
            self._rounded(_VOCABULARIES, Linear(weight)).weight, self._cache if self._packer else None
        )

    def layer(
        self, name: str, width: int, branches: Sequence[Branch], scale: float = 1, is_counted: bool = True
    ) -> Layer:
        """Make a layer that adds each branch's result to the hidden state in turn, and then scales that.

        If a layer is built in parts, only one of them `is_counted` in the log.
        """
        native: Callable[..., Layer] = partial(NativeLayer, scale=scale)
        in_torch: Callable[..., Layer] = partial(TorchLayer, scale=scale)
        return self._fastest(name, width, branches, _DECODERS, native, in_torch, is_counted)

    def tower_layer(self, name: str, width: int, branches: Sequence[Branch]) -> TowerLayer:
        """Make a layer whose first branch has a `TowerAttention`."""
        return self._fastest(name, width, branches, _TOWERS, NativeTowerLayer, TorchTowerLayer)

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
        roundings: dict[str | None, Rounding],
        native: Callable[[Sequence[Branch], int, Packer], T],
        in_torch: Callable[[Sequence[Branch]], T],
        is_counted: bool = True,
    ) -> T:
        _check_widths(name, width, branches)
        branches = [_mapped(partial(_on_linears, partial(self._rounded, roundings)), b) for b in branches]
        if self._packer and self._is_native:
            with contextlib.suppress(NoNativeForm):
                layer = native(branches, width, self._packer)
                floats, flag = "bfloat16" if self._in_bfloat16 else "float32", self._placement.quantization
                self._layers[f"native layers in {flag if flag in roundings else floats}"] += is_counted
                return layer
        branches = [_mapped(self._fast, branch) for branch in branches]
        if self._fuser and (fused := self._fuser.layer(branches, width)):
            self._layers["layers of fused operators"] += is_counted
            return in_torch(fused)
        self._layers["layers of torch operators"] += is_counted
        return in_torch(branches)

    def _rounded(self, roundings: dict[str | None, Rounding], linear: Linear) -> Linear:
        if linear.exact or not (rounding := roundings.get(self._placement.quantization)):
            return linear
        return replace(linear, weight=as_stored(linear.weight).changed(rounding, "rounded"))

    def _fast(self, operator: Operator) -> Operator:
        if isinstance(operator, Linear):
            return self.operator(operator)
        if isinstance(operator, Experts):
            return self._loaded(operator)
        return operator

    def _loaded(self, experts: Experts) -> Experts:
        """Read the experts' weights. On a GPU they stay quantised if the kernel is right on them."""
        was_quantised = as_stored(experts.up.weight).is_quantised
        experts = _on_linears(lambda linear: replace(linear, weight=loaded(linear.weight)), experts)
        is_grouped = any(isinstance(part.weight, GroupedWeight) for part in (experts.up, experts.down))
        if was_quantised and isinstance(experts.up.weight, FloatWeight):
            self._layers["mixtures widened to float32, since their experts' inputs differ in order"] += 1
        if is_grouped and self._placement.device.type == "cuda":
            up, down = experts.stacks()
            if reads_experts(experts.spec, up, down, self._placement):
                return experts
            dtype = self._placement.dtype
            return _on_linears(
                lambda part: replace(part, weight=FloatWeight(part.weight.floats(dtype))), experts
            )
        return experts


def _mapped(change: Callable[[Operator], Operator], branch: Branch) -> Branch:
    """Change each operator, and those that it holds."""

    def changed(operator: Operator) -> Operator:
        if isinstance(operator, Side):
            return replace(operator, branch=_mapped(change, operator.branch))
        if isinstance(operator, Clipped):
            return replace(operator, linears=_mapped(change, operator.linears))
        return change(operator)

    return list(map(changed, branch))


def _on_linears(change: Callable[[Linear], Linear], operator: AnOperator) -> AnOperator:
    """Change a linear map, or those of the experts."""
    if isinstance(operator, Experts):
        shared = operator.shared and (change(operator.shared[0]), change(operator.shared[1]))
        return replace(operator, up=change(operator.up), down=change(operator.down), shared=shared)
    return cast(AnOperator, change(operator)) if isinstance(operator, Linear) else operator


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


def _fuses(placement: Placement) -> bool:
    return placement.device.type == "cuda"


def _runs_natively(placement: Placement, has_kernel: bool) -> bool:
    """Whether whole layers go to the native library."""
    if placement.quantization == "int8":
        if placement.device.type != "cpu":
            raise ValueError("--quantization int8 runs only on the CPU; take int4, or add --device cpu")
        if placement.dtype is torch.float16:
            raise ValueError("--quantization int8 needs --dtype auto, float32 or bfloat16, not float16")
        if not has_kernel:
            raise ValueError("--quantization int8 needs a CPU with AVX2, and a C compiler")
    # oneDNN can use AMX's matrix unit, which the native kernel cannot.
    prefers_onednn = placement.dtype is torch.bfloat16 and cpu_has_amx() and not placement.quantization
    return has_kernel and placement.dtype is not torch.float16 and not prefers_onednn
