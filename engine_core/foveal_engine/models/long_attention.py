"""A tower's attention over a large picture, in pieces.

On a CPU one call could take minutes, and the supervisor would take the engine for stalled.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from foveal_engine.models.base import ModelConfig

_NAME = "foveal_pieces"
_QUERIES = 2048
_progress = torch.nn.Identity()  # the runner counts the modules that are called


def attend_in_pieces(vision: ModelConfig) -> None:
    vision._attn_implementation = _NAME


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: None, scaling: float, **others: object
) -> tuple[Tensor, None]:
    attend = torch.nn.functional.scaled_dot_product_attention
    pieces = [_progress(attend(part, key, value, scale=scaling)) for part in query.split(_QUERIES, 2)]
    return torch.cat([piece.transpose(1, 2) for piece in pieces], 1), None


AttentionInterface.register(_NAME, _attend)
