"""The configuration that an engine is started with."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from foveal_shared.adapters import Adapter

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8", "int4"]
ModelImpl = Literal["auto", "transformers"]
Runner = Literal["auto", "generate", "pooling"]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Mebibytes = Annotated[float, Meta(ge=0, le=2**31)]
Seconds = Annotated[float, Meta(ge=1, le=2**31)]

MAX_DRAFTS = 63
MAX_ENGINES = 256
MAX_THREADS = 1024
MAX_STORE_GB = 2**20


def dtype_named(name: str) -> str:
    """Take vLLM's and torch's names too."""
    return {"half": "float16", "float": "float32"}.get(name, name.removeprefix("torch."))


class SpeculativeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """vLLM's names. A match may have any length here, so its two bounds are only accepted."""

    method: Literal["ngram", "draft_model", "mtp", "qwen3_5_mtp", "qwen3_next_mtp", "glm_ocr_mtp"] | None = (
        None
    )
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=MAX_DRAFTS)] = 15
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None

    def __post_init__(self) -> None:
        names_a_model = self.model not in (None, "ngram")
        if self.method == "draft_model" and not (names_a_model and self.model):
            raise ValueError("the method draft_model needs a model")
        if names_a_model and self.method not in (None, "draft_model"):
            raise ValueError(f"the method {self.method} takes no model; leave one of the two out")

    @property
    def draft_model(self) -> str | None:
        return self.model if self.num_speculative_tokens and self.model != "ngram" else None

    @property
    def uses_mtp(self) -> bool:
        return bool(self.num_speculative_tokens and self.method and self.method.endswith("mtp"))


class LoraModule(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    path: Annotated[str, Meta(min_length=1)]  # a folder, or a name on the hub

    @staticmethod
    def fields_of(text: str) -> dict[str, str]:
        """Split `NAME=PATH`."""
        name, _, path = text.partition("=")
        return {"name": name, "path": path}


class EngineConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name. `None` leaves the choice to the engine."""

    model: str
    revision: str | None = None  # this and the next two are used up in finding the model's folder
    mmproj: str | None = None
    tokenizer: str | None = None
    runner: Runner = "auto"  # an engine is told one of the other two
    lora_modules: tuple[LoraModule, ...] = ()
    max_lora_rank: Count | None = None
    own_adapter: LoraModule | None = None  # no flag: it is found with the model, if that is an adapter
    device: str = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    model_impl: ModelImpl = "auto"
    trust_remote_code: bool = False
    chat_template: str | None = None  # a path or Jinja text; only the frontend reads it
    max_model_len: Count | None = None
    max_num_seqs: Count = 64
    max_num_batched_tokens: Count | None = None
    enable_prefix_caching: bool = True
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    encoder_cache_mb: Mebibytes | None = None
    kv_cache_mb: Mebibytes | None = None
    gpu_memory_utilization: Annotated[float, Meta(ge=0.01, le=1)] | None = None
    engine_timeout: Seconds = 10
    stall_timeout: Seconds = 60
    engines: Annotated[int, Meta(ge=1, le=MAX_ENGINES)] = 1
    threads: Annotated[int, Meta(ge=1, le=MAX_THREADS)] | None = None  # the total over all engines
    backend: tuple[str, ...] = ()  # the URLs of remote workers, which replace the local engines
    share_worker_caches: bool = False
    store: str | None = None
    store_max_gb: Annotated[float, Meta(ge=0, le=MAX_STORE_GB)] = 10

    @property
    def heartbeat_seconds(self) -> float:
        """How often the engine sends a heartbeat, and its supervisor checks for one."""
        return min(self.engine_timeout, self.stall_timeout, 10) / 10


class Budget(Struct, frozen=True):
    """The largest size of one item of a modality, under the server's default options."""

    tokens: int  # embedding rows
    unit_rows: int  # rows of one unit, which bounds the size of an image or a frame
    frames: int = 1
    may_shrink: bool = False  # the engine lowers `unit_rows` if its GPU cannot encode so many


class Launch(Struct, frozen=True):
    """The arguments for starting one engine. Only the drill sets `fault_hooks`; no flag or request can."""

    config: EngineConfig
    fault_hooks: bool = False
    budgets: tuple[Budget, ...] = ()
    adapters: tuple[Adapter, ...] = ()  # to load at once, so that one which does not fit stops the start
    number: int = 0  # this engine's index, which selects its GPU or its share of the cores
    file_hashes: tuple[bytes, ...] = ()  # hashes of the model's files, for the store's keys
    socket_path: str = ""  # each process gets its own as it is forked
