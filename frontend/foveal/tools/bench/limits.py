"""The best that this machine's hardware allows on each workload, for SmolVLM2-256M."""

import subprocess
import sys

import msgspec

from foveal.errors import BenchError
from foveal_shared.rates import Rates

_TILE_FLOP = 213e9
_PREFILL_FLOP = 215e9  # of all 874 tokens
_TILES = 13
_DECODER_BYTES = 270e6  # at 16 bits


def measure_rates() -> Rates:
    """Measure this machine's FLOP/s and memory bandwidth, in a subprocess with the engine's kernels."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "foveal_engine.worker.rates"], capture_output=True, text=True
    )
    if done.returncode:
        raise BenchError(f"cannot measure this machine: {done.stderr}")
    return msgspec.json.decode(done.stdout, type=Rates)


def limits(rates: Rates) -> dict[str, float]:
    return {
        "cold": (_TILES * _TILE_FLOP + _PREFILL_FLOP) / rates.flops,
        "moved": _PREFILL_FLOP / rates.flops,
        "screen": 2 * (_TILE_FLOP + _PREFILL_FLOP / _TILES) / rates.flops,
        "decode_1": rates.bytes_per_second / _DECODER_BYTES,
    }
