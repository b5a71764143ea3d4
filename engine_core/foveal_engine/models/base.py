"""What the runner needs of a model, on either path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVShape
from foveal_engine.layers import Heads
from foveal_engine.layers.lora import LoadedAdapter, RowAdapters, Sites
from foveal_shared.messages import Pixels

# A transformers configuration, and a model. Their attributes depend on the family, so no type describes them.
ModelConfig = Any
Module = Any


@dataclass(frozen=True)
class Wanted:
    """The rows that give logits. The other rows can stop once they have written the cache's last layer."""

    rows: Tensor
    attention: Callable[[], AttentionBackend]  # makes a step of those rows alone


@dataclass(frozen=True)
class Extras:
    """The inputs of a decoder's pass that only some families have."""

    axes: Tensor | None = None  # [3, tokens]; rotary positions in place of the attention's own
    deep: Sequence[Tensor] = ()  # [tokens, hidden] each; added after the first layers
    contexts: Sequence[tuple[slice, Tensor]] = ()  # each chunk's rows, and what their cross-attention reads
    tokens: Tensor | None = None  # [tokens]; the ids, for a decoder that looks them up in each layer
    media: Tensor | None = None  # [tokens], bool; on a CPU, the rows that hold media
    wanted: Wanted | None = None  # only for a tuned decoder, which then gives just those rows
    adapters: RowAdapters | None = None  # only for a tuned decoder


NO_EXTRAS = Extras()


class Decoder(Protocol):
    kv_shape: KVShape
    flops_per_token: float

    def embed(self, tokens: Tensor) -> Tensor:
        """Look `[tokens]` up, as a new `[tokens, hidden]`."""

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = ...) -> Tensor:
        """Run the layers over `[tokens, hidden]`, which they may overwrite."""

    def normalized(self, hidden: Tensor) -> Tensor:
        """Apply the last norm to some of the rows that `forward` gave."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn some of the rows that `forward` gave into `[rows, vocabulary]`."""


class Encoder(Protocol):
    shares_passes: bool  # `run` takes several units, if it is to encode them whole

    def flops(self, rows: int) -> float:
        """Estimate the arithmetic for a unit of so many rows."""

    def stages(self, rows: int) -> int:
        """Into how many equal shares the scheduler may cut that."""

    def run(
        self,
        values: Sequence[Any],
        start: float,
        stop: float,
        progress: Callable[[], None],
        adapter: LoadedAdapter | None = None,
    ) -> list[Any]:
        """Do the units' work from the share `start` to the share `stop`, and call `progress` on the way.

        At 0 a value is a unit's pixels. At 1 it is its `[rows, width]`, or what cross-attention reads.
        The adapter that a unit begins with stays with it.
        """


class Units(ABC):
    """What a family's encoder takes and gives."""

    depth = 0  # a row also holds this many of `Extras.deep`, after its embedding
    both_ways = False  # in the decoder, the rows of a span also see its later rows
    attends = False  # a row holds each decoder layer's key and value for cross-attention, and no embedding
    has_grids = False  # the rows of a span take rotary positions on three axes
    vector_size = 0  # if not 0, a unit gives one row of this width: its vector, which no decoder reads

    @abstractmethod
    def rows_for(self, pixels: Pixels) -> int:
        """How many rows these pixels give. Raises `ValueError` if the encoder cannot take them."""

    @abstractmethod
    def blank(self, rows: int) -> Pixels:
        """Make a unit that is as costly to encode as any other of that many rows."""

    def small_units(self, rows: int) -> list[Pixels]:
        """A unit of about so many rows for each kind of media that the model takes, to try it at start-up."""
        return [self.blank(rows)]


class Tower(Units):
    """A family's units, and the call that has transformers encode one."""

    any_size = False  # attention runs over a whole picture, unmasked, however large it is
    patches_per_row: float = 1  # what the tower's layers work on
    loader = "AutoModelForImageTextToText"  # the class of transformers that loads the model
    has_audio = False  # it takes sounds too, which transformers' modules encode even on the tuned path

    def is_sound(self, pixels: Pixels) -> bool:
        """Whether the unit is a sound, in a model that takes both sounds and pictures."""
        return False

    def drop_decoder(self, config: ModelConfig) -> None:
        """Change transformers' configuration so that it builds no decoder."""
        config.get_text_config().num_hidden_layers = 0

    @abstractmethod
    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        """Encode one unit, as `[rows, width]`."""


@dataclass(frozen=True)
class Model:
    text: ModelConfig
    decoder: Decoder
    encoder: Encoder | None
    tower: Units | None
    path: str  # for the log
    context: int  # the most tokens that a request may have
    mapped_bytes: int = 0  # of weights in mapped files, which the system counts as free memory
    is_quantised: bool = False  # in its files, or as it was loaded
    sites: Sites | None = None  # where adapters can change it, on the tuned path
    is_native: bool = False  # its tuned layers all run in the native library

    @property
    def kv_shape(self) -> KVShape:
        return self.decoder.kv_shape

    @property
    def both_ways(self) -> bool:
        return self.tower is not None and self.tower.both_ways

    @property
    def depth(self) -> int:
        return self.tower.depth if self.tower else 0

    @property
    def attends(self) -> bool:
        return self.tower is not None and self.tower.attends

    @property
    def has_two_towers(self) -> bool:
        return self.tower is not None and self.tower.vector_size > 0

    @property
    def row_width(self) -> int:
        if self.tower and self.tower.vector_size:
            return self.tower.vector_size
        parts = 2 * self.kv_shape.layers if self.attends else 1 + self.depth
        width: int = self.text.hidden_size * parts
        return width

    def entry_shape(self, rows: int) -> tuple[int, ...]:
        """The shape of what the encoder gives for a unit."""
        layers, spec = self.kv_shape.layers, self.kv_shape.attention[0]
        return (layers, 2, spec.heads, rows, spec.head_size) if self.attends else (rows, self.row_width)

    @property
    def flops_per_token(self) -> float:
        return self.decoder.flops_per_token

    @property
    def weights_per_token(self) -> float:
        """How many weights a decode step reads, with the output head's."""
        return self.flops_per_token / 2 + int(self.text.vocab_size * self.text.hidden_size)


def heads_of(text: ModelConfig) -> Heads:
    query = text.num_attention_heads
    size = getattr(text, "head_dim", None) or text.hidden_size // query
    return Heads(query, getattr(text, "num_key_value_heads", None) or query, size)


def windows_of(text: ModelConfig) -> tuple[int | None, ...]:
    """Each layer's sliding window. As in transformers, without `layer_types` a window is every layer's."""
    window = getattr(text, "sliding_window", None) or None
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds[: text.num_hidden_layers])


def kv_shape_of(text: ModelConfig) -> KVShape:
    heads = heads_of(text)
    return KVShape.uniform(windows_of(text), heads.kv, heads.size)


def flops_of(text: ModelConfig, shape: KVShape) -> float:
    """Estimate a token's arithmetic in a decoder whose layers are alike."""
    spec = shape.attention[0]
    attention = 2 * (text.num_attention_heads + spec.heads) * spec.head_size
    middle = getattr(text, "intermediate_size", None)
    middle = middle if isinstance(middle, int) else 3 * text.hidden_size
    return float(2 * shape.layers * text.hidden_size * (attention + 3 * middle))
