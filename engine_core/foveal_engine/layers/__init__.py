"""The operators that models are made of.

Each has a torch form, which runs on any device and is the oracle of its native form. `builder.py` turns a
list of them into a layer that runs by the fastest path.
"""

from foveal_engine.layers.activation import Activation
from foveal_engine.layers.attention import Attention, Heads, TowerAttention
from foveal_engine.layers.clipped import Clipped
from foveal_engine.layers.experts import Experts
from foveal_engine.layers.joins import Plus, Times, TimesLayerInput
from foveal_engine.layers.linear import Linear
from foveal_engine.layers.norm import HeadNorm, Norm, Scale
from foveal_engine.layers.recurrent import Convolve, DeltaRule
from foveal_engine.layers.rotary import Rotary, Rotate

__all__ = [
    "Activation",
    "Attention",
    "Clipped",
    "Convolve",
    "DeltaRule",
    "Experts",
    "HeadNorm",
    "Heads",
    "Linear",
    "Norm",
    "Plus",
    "Rotary",
    "Rotate",
    "Scale",
    "Times",
    "TimesLayerInput",
    "TowerAttention",
]
