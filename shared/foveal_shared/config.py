"""What an engine is started with."""

from typing import Literal

from msgspec import Struct

DType = Literal["auto", "float32", "bfloat16", "float16"]
ModelImpl = Literal["auto", "transformers"]


class EngineConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name. `None` leaves the choice to the engine."""

    model: str
    device: str = "auto"
    dtype: DType = "auto"
    model_impl: ModelImpl = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    encoder_cache_mb: float | None = None
    kv_cache_mb: float | None = None
