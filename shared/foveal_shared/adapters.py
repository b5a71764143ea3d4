"""A LoRA adapter as the frontend hands it to an engine."""

import re

from msgspec import Struct

# Where a module lies in a model depends on the class that loaded it, and on transformers' version.
_WRAPPERS = re.compile(
    r"(?<![^.])(base_model|model|language_model)\.|(?<![^.])text_model\.(?=layers)|(?<=tower\.)vision_model\."
)
_DECODER = ("layers.", "per_layer_", "text_model.", "text_projection")


class Adapter(Struct, frozen=True):
    """Each key hashes what the adapter changes in one part of the model. It is empty if that is nothing."""

    name: str
    path: str = ""  # of a file with its `Changes` as msgpack; a remote worker has its own
    decoder_key: bytes = b""
    tower_key: bytes = b""  # the connector counts as the tower


class Array(Struct, frozen=True):
    dtype: str  # as torch names it
    shape: tuple[int, ...]
    data: bytes


class LowRank(Struct, frozen=True):
    """Adds `scale * up @ down` to a weight. With DoRA, each output's weights then get their `lengths`."""

    down: Array
    up: Array
    scale: float
    lengths: Array | None = None


Changes = dict[str, LowRank]  # by `module_name`


def module_name(path: str) -> str:
    """A module's name, the same for a checkpoint and for any adapter of it."""
    return _WRAPPERS.sub("", path).replace("mlp_AR.", "projector.")  # so in PaddleOCR-VL's files


def is_in_decoder(name: str) -> bool:
    return name.startswith(_DECODER)
