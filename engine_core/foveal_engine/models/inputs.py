"""From a unit's pixels to an encoder's input, and the pixels of units that the engine makes up."""

import math

import safetensors.torch
import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.device import Placement
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Pixels, Unit


def normalize(pixels: Pixels, placement: Placement) -> Tensor:
    """The encoder's input. Pixels reach the device as uint8, at a quarter of the bytes."""
    data = torch.frombuffer(bytearray(pixels.data), dtype=torch.uint8).view(pixels.shape)
    mean, std = upload(torch.tensor([pixels.mean, pixels.std]), placement.device)[..., None, None]
    return upload(data, placement.device).float().sub_(mean).div_(std).to(placement.dtype)


def unpack(pixels: Pixels, placement: Placement) -> dict[str, Tensor]:
    """The encoder's inputs, where they came as a processor's own tensors."""
    return {
        name: tensor.to(placement.device, placement.dtype if tensor.is_floating_point() else None)
        for name, tensor in safetensors.torch.load(bytes(pixels.data)).items()
    }


def black(rows: int, shape: tuple[int, ...], form: tuple[int, ...] = ()) -> Pixels:
    data = memoryview(bytes(math.prod(shape)))
    return Pixels(Unit(UnitKey(b""), rows), shape, (0.0,) * 3, (1.0,) * 3, data, form)


def packed(rows: int, tensors: dict[str, Tensor], form: tuple[int, ...] = ()) -> Pixels:
    data = memoryview(safetensors.torch.save({name: own.contiguous() for name, own in tensors.items()}))
    return Pixels(Unit(UnitKey(b""), rows), (len(data),), (), (), data, form)
