"""What an engine is started with."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8"]
ModelImpl = Literal["auto", "transformers"]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Mebibytes = Annotated[float, Meta(ge=0, le=2**31)]
Seconds = Annotated[float, Meta(ge=1, le=2**31)]

MAX_ENGINES = 256
MAX_THREADS = 1024
MAX_STORE_GB = 2**20


class EngineConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name. `None` leaves the choice to the engine."""

    model: str
    device: str = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    model_impl: ModelImpl = "auto"
    trust_remote_code: bool = False
    chat_template: str | None = None  # a path or Jinja text; like the model's own, only the frontend reads it
    max_model_len: Count | None = None
    max_num_seqs: Count = 64
    max_num_batched_tokens: Count | None = None
    enable_prefix_caching: bool = True
    encoder_cache_mb: Mebibytes | None = None
    kv_cache_mb: Mebibytes | None = None
    engine_timeout: Seconds = 10
    stall_timeout: Seconds = 60
    engines: Annotated[int, Meta(ge=1, le=MAX_ENGINES)] = 1
    threads: Annotated[int, Meta(ge=1, le=MAX_THREADS)] | None = None  # of all engines together
    backend: tuple[str, ...] = ()  # the URLs of workers, which take the place of the local engines
    share_worker_caches: bool = False
    store: str | None = None
    store_max_gb: Annotated[float, Meta(ge=0, le=MAX_STORE_GB)] = 10

    @property
    def heartbeat_seconds(self) -> float:
        """How often the engine reports, and its supervisor looks."""
        return min(self.engine_timeout, self.stall_timeout, 10) / 10


class Budget(Struct, frozen=True):
    """The most that one item of a modality takes under the server's own options."""

    tokens: int  # embedding rows
    unit_rows: int  # of one unit: the bound on an image's or a frame's size
    frames: int = 1


class Launch(Struct, frozen=True):
    """The order to start one engine. No flag, variable or request sets `fault_hooks`: only the drill does."""

    config: EngineConfig
    fault_hooks: bool = False
    budgets: tuple[Budget, ...] = ()
    number: int = 0  # among `config.engines`; it decides the GPU, or the share of the cores
    file_hashes: tuple[bytes, ...] = ()  # of the model, for the store's keys
    socket_path: str = ""  # each process gets its own as it is forked
