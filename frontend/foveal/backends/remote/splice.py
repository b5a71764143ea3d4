"""Write tensors into a protobuf message with one copy, which lets other streams run meanwhile.

protobuf's own classes copy a field at every level of nesting, and hold the GIL while they do. On the wire a
message is only its fields, one after another, so the large ones are appended to what those classes write.
"""

import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from google.protobuf.message import Message

from foveal.backends.remote.values import serialise
from foveal.models.families.tensors import PIXELS

Parts = list[bytes | memoryview]

_DELIMITED = 2  # the wire type of bytes, strings and messages
_DATA = 1  # the number of a tensor's bytes in both protocols
_KEY, _VALUE = 1, 2  # in a map's entry


def with_tensors(
    inputs: Message, tensor_type: Callable[..., Message], tensors: Mapping[str, object]
) -> Parts:
    """`inputs` are `MultimodalInputs`, and `tensor_type` is their `TensorData`."""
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
    """`bytes.join` would hold the GIL. A `BytesIO` hands over its buffer without a copy."""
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
