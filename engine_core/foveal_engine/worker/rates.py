"""`python -m foveal_engine.worker.rates`: print what this machine's device can do, as JSON."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import msgspec
import torch

from foveal_engine.kernels.device import Placement, choose_placement
from foveal_engine.kernels.linear import OneDnnLinear, TorchLinear
from foveal_engine.layers.builder import LayerBuilder
from foveal_engine.layers.linear import Linear, Product
from foveal_engine.layers.weight import FloatWeight
from foveal_shared.rates import Rates

_SECONDS = 1.5  # for each candidate


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time the fastest call, since a limit is what the machine does when nothing disturbs it."""
    return min(_timed(work, device))


def _timed(work: Callable[[], object], device: torch.device) -> list[float]:
    calls = 50 if device.type == "cuda" else 1  # one call there is shorter than the wait for it
    seconds, deadline = list[float](), time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < deadline:
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append((time.perf_counter() - start) / calls)
    return seconds


def product_flops(placement: Placement) -> float:
    """The best of all matrix paths, Foveal's own included, on the encoder's largest product."""
    x = torch.randn(1024, 768).to(placement.device, placement.dtype)
    weight = torch.randn(3072, 768).bfloat16().to(placement.device, placement.dtype)
    paths: list[Product] = [
        TorchLinear(weight, None),
        LayerBuilder(placement).product(Linear(FloatWeight(weight))),
    ]
    if placement.device.type == "cpu" and torch.backends.mkldnn.is_available():
        paths.append(OneDnnLinear(weight, None))
    return (
        2 * len(x) * weight.numel() / min(best_seconds(partial(path, x), placement.device) for path in paths)
    )


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, over an array that no CPU cache holds."""
    data = torch.ones(2**28, device=device)
    return data.nbytes / min(best_seconds(read, device) for read in (data.sum, data.max))


def usual_bandwidth(device: torch.device) -> float:
    """The median bandwidth, which is far below the best where other machines share the memory."""
    data = torch.ones(2**28, device=device)
    return data.nbytes / median(_timed(data.sum, device))


def main() -> None:
    placement = choose_placement("auto", "auto")
    bandwidths = read_bandwidth(placement.device), usual_bandwidth(placement.device)
    rates = Rates(str(placement), product_flops(placement), *bandwidths)
    print(msgspec.json.encode(rates).decode())


if __name__ == "__main__":
    main()
