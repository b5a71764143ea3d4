"""What `python -m foveal_engine.worker.rates` measures for the benchmark."""

from msgspec import Struct


class Rates(Struct, frozen=True):
    device: str
    flops: float
    bytes_per_second: float  # at best
    usual_bytes_per_second: float
