"""The best that this machine's hardware allows on each workload."""

import subprocess
import sys
from typing import NamedTuple

import msgspec

from foveal.errors import BenchError
from foveal_shared.rates import Rates


class Work(NamedTuple):
    """What a model must do for the workloads' photo, and for one token."""

    encoder_flops: float
    prefill_flops: float
    units: int  # into which the photo is cut
    step_bytes: float  # at 16 bits


SMOLVLM2_256M = Work(13 * 213e9, 215e9, 13, 270e6)


def measure_rates() -> Rates:
    """Measure this machine's FLOP/s and memory bandwidth, in a subprocess with the engine's kernels."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "foveal_engine.worker.rates"], capture_output=True, text=True
    )
    if done.returncode:
        raise BenchError(f"cannot measure this machine: {done.stderr}")
    return msgspec.json.decode(done.stdout, type=Rates)


def limits(rates: Rates, work: Work = SMOLVLM2_256M) -> dict[str, float]:
    """The best possible figure for each workload that has one."""
    cold = (work.encoder_flops + work.prefill_flops) / rates.flops
    return {
        "cold": cold,
        "moved": work.prefill_flops / rates.flops,
        # A changed corner is in two units, a tile and the overview, unless the photo has only one.
        "screen": cold * 2 / max(work.units, 2),
        "decode_1": rates.bytes_per_second / work.step_bytes,
    }
