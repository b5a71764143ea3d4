"""Choose the optimisations that suit a device and a model. They change no answer."""

from dataclasses import dataclass

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.scheduler.speculation import Speculation
from foveal_shared.config import SpeculativeConfig

_GRAPH_TOKENS = 512  # with more, a GPU takes longer over a layer than Python takes to launch it
_DRAFT_OVERHEAD = 0.03  # building a guess's tables and sampling it, as a share of a step


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """Each is off on the CPU."""

    triton_attention: bool = False
    graph_rows: int = 0  # decode steps of up to so many rows are CUDA graphs, if attention is Triton's
    graph_tokens: int = 0  # with those, so are other steps of up to so many tokens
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


def most_torch_threads(model: Model, threads: int) -> int:
    """How many of the engine's threads torch should use while it serves.

    A native model with two towers runs short passes in which torch does almost nothing. Its idle threads
    would only spin on the cores that the native kernels need.
    """
    return 1 if model.has_two_towers and model.is_native else threads


def choose_speculation(
    model: Model, drafter: Model | None, placement: Placement, config: SpeculativeConfig
) -> Speculation | None:
    """Estimate what drafts cost, or give `None` if there are to be none.

    One stream's step is bound by reading the weights. The smaller those are, the more another row adds to it.
    """
    if not (most := config.num_speculative_tokens) or model.attends:
        return None
    draft_time = _read_time(drafter) / _read_time(model) + _DRAFT_OVERHEAD if drafter else None
    if placement.device.type == "cuda":
        return Speculation(most, 0.02, 1.5 if model.is_quantised else 0.4, draft_time)
    return Speculation(most, 0.4 if model.is_quantised else 0.2, 0, draft_time)


def _read_time(model: Model) -> float:
    return model.weights_per_token * (0.5 if model.is_quantised else 1)
