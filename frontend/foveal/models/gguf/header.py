"""Read the header of a GGUF file, or of all the parts of a split one."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from foveal.errors import StartError
from foveal_shared.disk_cache import cached_by_key
from foveal_shared.keys import digest, file_status
from foveal_shared.weights import GgufTensor

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_MOST_READS = 2**23  # three times what the largest vocabulary needs
_AGAIN = "download it again"
_ANOTHER = "take another quantisation, such as Q4_K_M"
_REQUIRED = object()


class Header(Struct, frozen=True):
    path: str
    values: dict[str, Any]
    tensors: dict[str, GgufTensor]  # each names its file by the whole path

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value. A key that begins with a dot follows the architecture's name."""
        name = self.architecture + key if key.startswith(".") else key
        if (value := self.values.get(name, default)) is _REQUIRED:
            raise StartError(f"{self.path} does not state {name}; {_AGAIN}, or convert the model anew")
        return value

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise StartError(f"{self.path} has no tensor {name}; {_AGAIN}, or convert the model anew")
        return self.tensors[name].shape

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))


def read_header(path: Path) -> Header:
    """Raises `StartError`. Any part of a split file stands for all of them."""
    match = PART.search(path.name)
    numbers = range(1, int(match[2]) + 1) if match else ()
    paths = [path.with_name(PART.sub(rf"-{number:05}-of-\2", path.name)) for number in numbers] or [path]
    first, *others = map(_cached, paths)
    tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
    if (stated := first.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StartError(
            f"{path} is a part of a split model with {stated} tensors, but {len(tensors)} were found; "
            "keep all its parts in one folder, under names that end as -00001-of-00002.gguf does"
        )
    return Header(first.path, first.values, tensors)


def _cached(path: Path) -> Header:
    """Read a header through the disk cache, since the library takes many seconds for a large vocabulary."""
    try:
        status = file_status(path.stat())
        if not status:
            return _read(path)
        key = digest(Path(__file__).read_bytes(), os.fsencode(path), status)
        return cached_by_key(Header, key, lambda: _read(path))
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error


def _read(path: Path) -> Header:
    import gguf  # late: a later start needs none of it
    import numpy as np

    class Reader(gguf.GGUFReader):
        """The library reads on past a file's end, and for as long as a damaged count says."""

        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.data, self.reads = np.asarray(self.data), self.reads + 1  # type: ignore[assignment]
            if (end := offset + np.dtype(dtype).itemsize * int(count)) > len(self.data):
                raise EOFError(f"it ends after {len(self.data):,} bytes, but has data up to {end:,} or more")
            if self.reads > _MOST_READS:
                raise ValueError("its header has no end")
            return super()._get(offset, dtype, count, override_order)

    try:
        reader = Reader(path)
        if reader.byte_order != "I":
            raise ValueError("it was written for big-endian processors")
        values = {name: field.contents() for name, field in reader.fields.items()}
    except EOFError as error:
        raise StartError(f"{path} is cut or damaged: {error}; {_AGAIN}") from error
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        if unknown := re.match(r"\D*(?:32\()?(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise StartError(f"{path} has a tensor of the unknown type {unknown[1]}; {_ANOTHER}") from error
        raise StartError(f"{path} is damaged, or no GGUF file: {error}; {_AGAIN}") from error
    tensors = {}
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type, tuple(reversed(tensor.shape.tolist()))
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError as error:
            raise StartError(
                f"{path} has {tensor.name} in the type {kind.name}, which cannot be read; {_ANOTHER}"
            ) from error
        tensors[tensor.name] = GgufTensor(
            str(path), tensor.data_offset, int(tensor.n_bytes), kind.name, shape
        )
    return Header(str(path), values, tensors)
