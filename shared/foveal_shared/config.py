"""What an engine is started with."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DType = Literal["auto", "float32", "bfloat16", "float16"]
ModelImpl = Literal["auto", "transformers"]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Mebibytes = Annotated[float, Meta(ge=0, le=2**31)]


class EngineConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name. `None` leaves the choice to the engine."""

    model: str
    device: str = "auto"
    dtype: DType = "auto"
    model_impl: ModelImpl = "auto"
    max_model_len: Count | None = None
    max_num_seqs: Count = 64
    max_num_batched_tokens: Count | None = None
    enable_prefix_caching: bool = True
    encoder_cache_mb: Mebibytes | None = None
    kv_cache_mb: Mebibytes | None = None
