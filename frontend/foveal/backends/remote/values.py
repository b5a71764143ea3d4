"""Tensors on the wire: their values, and their bytes."""

from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.errors import EngineError
from foveal.models.families.tensors import Values
from foveal_shared.messages import Pixels

BFLOAT16 = np.dtype("V2")  # numpy has none, so it is carried as two bytes
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": BFLOAT16,
    "uint8": np.dtype("u1"),
    "int64": np.dtype("<i8"),
    "uint32": np.dtype("<u4"),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Tensor(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    data: memoryview  # little-endian


def serialise(key: str, value: object) -> Tensor:
    """Raises `EngineError` for a value that the protocols have no type for."""
    if not isinstance(value, np.ndarray) or (dtype := value.dtype.newbyteorder("<")) not in _NAMES:
        kind = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise EngineError(
            f"{key} cannot be sent to a worker: it is {kind}, not a tensor of {', '.join(DTYPES)}"
        )
    return Tensor(
        value.shape, _NAMES[dtype], np.ascontiguousarray(value, dtype).reshape(-1).view(np.uint8).data
    )


def values_in(dtype: str) -> Values:
    """uint8 leaves the levels as they are. Floats are normalised in float32, and then rounded."""
    return Values(DTYPES[dtype], _copy if dtype == "uint8" else partial(_normalise, DTYPES[dtype]))


def _copy(piece: Pixels, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
    out[...] = levels


def _normalise(dtype: np.dtype[Any], piece: Pixels, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
    # The processors round a mean or a deviation to float32 before they scale it to levels.
    means, stds = (np.array([piece.mean, piece.std]) / 255).astype(np.float32) * np.float32(255)
    for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
        table = (np.arange(256, dtype=np.float32) - mean) / std
        _rounded(table, dtype).take(levels[channel], out=out[channel], mode="clip")


def _rounded(table: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype != BFLOAT16:
        return table.astype(dtype)
    bits = table.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(BFLOAT16)  # ties go to even
