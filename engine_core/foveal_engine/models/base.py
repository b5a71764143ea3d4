"""What the runner needs of a model, on either path."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention, KVShape
from foveal_engine.kernels.cuda.transfer import upload
from foveal_engine.kernels.device import Placement
from foveal_shared.messages import Pixels

# A transformers configuration. Its attributes depend on the model, so no static type describes it.
ModelConfig = Any


class Decoder(Protocol):
    def embed(self, tokens: Tensor) -> Tensor:
        """`[tokens]` to a new `[tokens, hidden]`."""

    def forward(self, hidden: Tensor, attention: Attention, wanted: Tensor) -> Tensor:
        """Run the layers over the batch, and return the logits of the `wanted` rows, which ascend."""


class Encoder(Protocol):
    @property
    def stages(self) -> int:
        """How many pieces a unit's encoding has. The scheduler may pause between them."""

    def run(self, stage: int, value: Tensor) -> Tensor:
        """Stage 0 takes the stacked pixels of like units, and the last gives `[units, rows, hidden]`."""


class UnitShape(Protocol):
    """What follows from a family's configuration alone."""

    @property
    def flops_per_row(self) -> float: ...

    def rows_for(self, shape: tuple[int, ...]) -> int:
        """The rows that pixels of this shape give. `ValueError` if the encoder cannot take them."""


@dataclass(frozen=True)
class Model:
    text: ModelConfig
    decoder: Decoder
    encoder: Encoder | None
    units: UnitShape | None
    path: str  # for the log

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.text.num_hidden_layers, self.text.num_key_value_heads, head_size(self.text))

    @property
    def flops_per_token(self) -> float:
        text = self.text
        attention = 2 * (text.num_attention_heads + text.num_key_value_heads) * head_size(text)
        return float(2 * text.num_hidden_layers * text.hidden_size * (attention + 3 * text.intermediate_size))

    @property
    def context(self) -> int:
        """Attention here has no sliding window, so a model that has one is served within it."""
        longest: int = self.text.max_position_embeddings
        return min(longest, getattr(self.text, "sliding_window", None) or longest)


def head_size(text: ModelConfig) -> int:
    size: int = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return size


def normalize(pixels: Pixels, placement: Placement) -> Tensor:
    """The encoder's input. Pixels reach the device as uint8, at a quarter of the bytes."""
    data = torch.frombuffer(bytearray(pixels.data), dtype=torch.uint8).view(pixels.shape)
    mean, std = upload(torch.tensor([pixels.mean, pixels.std]), placement.device)[..., None, None]
    return upload(data, placement.device).float().sub_(mean).div_(std).to(placement.dtype)
