"""The ways of running that pay on a device. They change no answer."""

from dataclasses import dataclass

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.scheduler.speculation import Speculation
from foveal_shared.config import SpeculativeConfig

_GRAPH_TOKENS = 512  # with more, a GPU takes longer over a layer than Python takes to launch it


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """Each is off on the CPU."""

    triton_attention: bool = False
    graph_rows: int = 0  # decode steps of up to so many rows are CUDA graphs, if attention is Triton's
    graph_tokens: int = 0  # and then so are other steps of up to so many tokens
    batch_units: bool = False
    schedule_ahead: bool = False


def choose_options(model: Model, placement: Placement, max_num_seqs: int) -> RunnerOptions:
    if placement.device.type != "cuda":
        return RunnerOptions()
    # transformers' modules may read a tensor's value, which a graph cannot record.
    graph_rows = max_num_seqs if isinstance(model.decoder, TunedDecoder) else 0
    return RunnerOptions(
        triton_attention=True,
        graph_rows=graph_rows,
        graph_tokens=_GRAPH_TOKENS,
        batch_units=True,
        schedule_ahead=True,
    )


def choose_speculation(model: Model, placement: Placement, config: SpeculativeConfig) -> Speculation | None:
    """One stream's step waits for its weights, so the fewer bytes those have, the more another row adds."""
    if not config.num_speculative_tokens or model.attends:
        return None
    is_quantised = placement.quantization is not None
    if placement.device.type == "cuda":
        return Speculation(config.num_speculative_tokens, 0.02, extra_time=1.5 if is_quantised else 0.4)
    return Speculation(config.num_speculative_tokens, 0.4 if is_quantised else 0.2)
