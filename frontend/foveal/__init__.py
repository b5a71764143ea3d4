"""Foveal serves models that read images, video and sound.

Its public surface is the `foveal` command, its routes, and the names below. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foveal.llm.blocking import LLM
    from foveal.llm.lora import LoRARequest
    from foveal.llm.params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
    from foveal.llm.pooling import PoolingParams
    from foveal.llm.streaming import AsyncLLM
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that `foveal --help` is quick."""
        modules = {
            "LLM": "blocking",
            "AsyncLLM": "streaming",
            "LoRARequest": "lora",
            "PoolingParams": "pooling",
            "RepetitionDetectionParams": "params",
            "SamplingParams": "params",
            "StructuredOutputsParams": "params",
        }
        if name not in modules:
            raise AttributeError(f"module 'foveal' has no attribute {name!r}")
        return getattr(importlib.import_module(f"foveal.llm.{modules[name]}"), name)


__all__ = [
    "LLM",
    "AsyncLLM",
    "LoRARequest",
    "PoolingParams",
    "RepetitionDetectionParams",
    "SamplingParams",
    "StructuredOutputsParams",
]
