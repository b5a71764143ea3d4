"""The ways of running that pay on a GPU. They change no answer, and each is off on the CPU."""

from dataclasses import dataclass

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.models.decoder import TunedDecoder

_GRAPH_TOKENS = 512  # with more, a GPU takes longer over a layer than Python takes to launch it


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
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
