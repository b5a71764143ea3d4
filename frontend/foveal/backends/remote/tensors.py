"""Make tensors' values, and write them into a protobuf message with one copy, without holding the GIL.

protobuf's own classes copy a field at every level of nesting, and hold the GIL while they do. On the wire a
message is only its fields, one after another, so the large ones are appended to what those classes write.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import Message
from msgspec import Struct
from numpy.typing import NDArray

from foveal.errors import EngineError
from foveal.models.families.tensors import PIXELS, Values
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
Parts = list[bytes | memoryview]

_DELIMITED = 2  # the wire type of bytes, strings and messages
_DATA = 1  # the number of a tensor's bytes in both protocols
_KEY, _VALUE = 1, 2  # in a map's entry


class Tensor(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    data: memoryview  # little-endian


def serialise(key: str, value: object) -> Tensor:
    """Convert an array to its wire form. Raises `EngineError` for a type that the protocols lack."""
    if not isinstance(value, np.ndarray) or (dtype := value.dtype.newbyteorder("<")) not in _NAMES:
        kind = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise EngineError(
            f"{key} cannot be sent to a worker: it is {kind}, not a tensor of {', '.join(DTYPES)}"
        )
    return Tensor(
        value.shape, _NAMES[dtype], np.ascontiguousarray(value, dtype).reshape(-1).view(np.uint8).data
    )


def values_in(dtype: str) -> Values:
    """How to write pixels in a type: uint8 as they are, floats normalised in float32 and then rounded."""
    return Values(DTYPES[dtype], _copy if dtype == "uint8" else partial(_normalise, DTYPES[dtype]))


def _copy(tile: Pixels, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
    out[...] = levels


def _normalise(dtype: np.dtype[Any], tile: Pixels, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
    # The processors round a mean or a deviation to float32 before they scale it to levels.
    means, stds = (np.array([tile.mean, tile.std]) / 255).astype(np.float32) * np.float32(255)
    for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
        table = (np.arange(256, dtype=np.float32) - mean) / std
        _rounded(table, dtype).take(levels[channel], out=out[channel], mode="clip")


def _rounded(table: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype != BFLOAT16:
        return table.astype(dtype)
    bits = table.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(BFLOAT16)  # ties go to even


def with_tensors(
    inputs: Message, tensor_type: Callable[..., Message], tensors: Mapping[str, object]
) -> Parts:
    """Serialise `MultimodalInputs` with these tensors added. `tensor_type` is their `TensorData`."""
    parts: Parts = [inputs.SerializeToString()]
    for key, value in tensors.items():
        tensor = serialise(key, value)
        head = tensor_type(shape=tensor.shape, dtype=tensor.dtype).SerializeToString()
        whole = [head, *_numbered(_DATA, [tensor.data])]
        if key == PIXELS:
            parts += field(inputs, "pixel_values", whole)
        else:
            entry = _numbered(_KEY, [key.encode()]) + _numbered(_VALUE, whole)
            parts += field(inputs, "model_specific_tensors", entry)
    return parts


def field(message: Message, name: str, content: Parts) -> Parts:
    return _numbered(message.DESCRIPTOR.fields_by_name[name].number, content)


def joined(parts: Sequence[bytes | memoryview]) -> bytes:
    """Join the parts. `bytes.join` would hold the GIL, and a `BytesIO` gives its buffer without a copy."""
    file, start = io.BytesIO(bytes(sum(map(len, parts)))), 0
    with file.getbuffer() as buffer:
        for part in parts:
            np.copyto(np.frombuffer(buffer, np.uint8, len(part), start), np.frombuffer(part, np.uint8))
            start += len(part)
    return file.getvalue()


def _numbered(number: int, content: Parts) -> Parts:
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, content))), *content]


def _varint(value: int) -> bytes:
    *lower, highest = (value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(seven | 0x80 for seven in lower), highest])
