"""Turn a unit's pixels into an encoder's input, and make blank units for profiling."""

import math
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload, upload_bytes
from foveal_engine.kernels.device import Placement
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Pixels, Unit


def upload_pixels(units: Sequence[Pixels], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Upload units of one shape, mean and std. Returns their stacked uint8, the mean and the std."""
    first = units[0]
    mean, std = upload(torch.tensor([first.mean, first.std]), device)[..., None, None]
    return upload_bytes([pixels.data for pixels in units], device).view(len(units), *first.shape), mean, std


def normalize(pixels: Pixels, placement: Placement) -> Tensor:
    data, mean, std = upload_pixels([pixels], placement.device)
    return data[0].float().sub_(mean).div_(std).to(placement.dtype)


def unpack(pixels: Pixels, placement: Placement) -> dict[str, Tensor]:
    """Load the tensors of a unit that came as a processor's own output."""
    return {
        name: tensor.to(placement.device, placement.dtype if tensor.is_floating_point() else None)
        for name, tensor in safetensors.torch.load(bytes(pixels.data)).items()
    }


def black(rows: int, shape: tuple[int, ...], form: tuple[int, ...] = ()) -> Pixels:
    """Make a blank unit. Its values normalise to -1, since transformers would take zeros for padding."""
    data = memoryview(bytes(math.prod(shape)))
    return Pixels(Unit(UnitKey(b""), rows), shape, (1.0,) * 3, (1.0,) * 3, data, form)


def packed(rows: int, tensors: dict[str, Tensor], form: tuple[int, ...] = ()) -> Pixels:
    data = memoryview(safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    return Pixels(Unit(UnitKey(b""), rows), (len(data),), (), (), data, form)
