"""Everything that crosses the socket: commands to the engine, and events back.

No struct validates itself. msgspec would run `__post_init__` while decoding, and the engine checks
a request itself, where it can answer.
"""

from typing import Any, Literal

from msgspec import Struct

from foveal_shared.adapters import Adapter
from foveal_shared.keys import UnitKey
from foveal_shared.sampling import SamplingParams

FinishReason = Literal["stop", "length", "repetition"]  # the frontend gives the last
EntryKind = Literal["rows", "block", "state", "name", "media"]  # in the store
Direction = Literal["read", "write"]
Fault = Literal["damaged", "unfinished", "refused", "unreachable"]

NO_TOKEN = -1  # ends a choice without a token, as with `max_tokens` at 0


class Unit(Struct, frozen=True, array_like=True):
    """The smallest piece that the encoder handles by itself, and how many embedding rows it gives."""

    key: UnitKey
    rows: int


class Grid(Struct, frozen=True, array_like=True):
    """Rows that take rotary positions on three axes: time, height and width, each counted from an origin."""

    columns: int
    time: int = 0
    continues: bool = False  # the origin is that of the grid before, not the next free position


class Span(Struct, frozen=True, array_like=True):
    """Positions `start` to `end` take the rows of unit number `unit`, from its row `row` on."""

    start: int
    length: int
    unit: int
    row: int = 0
    grid: Grid | None = None

    @property
    def end(self) -> int:
        return self.start + self.length


class Pixels(Struct, frozen=True, weakref=True):
    """A unit's input: uint8 of shape `[..., channels, height, width]`, read as `(data - mean) / std`.

    With a shape of one axis it is a safetensors file instead, which holds a processor's own output.
    """

    unit: Unit
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    data: memoryview
    form: tuple[int, ...] = ()  # whatever else shapes the unit's rows; its family says what


class Submit(Struct, frozen=True, tag=True, kw_only=True):
    """Generate one choice. Pixels may be left out: the engine asks for those that it needs.

    For a model with cross-attention there is one unit and no span: every position attends to it.
    """

    tokens: list[int]
    sampling: SamplingParams
    # The answer so far, if a choice is resumed. Penalties, limits and draws treat it as generated.
    generated: tuple[int, ...] = ()
    choice: int = 0
    tenant: bytes = b""
    # The engine is shared fairly among owners, which are API keys, and among an owner's groups of choices.
    owner: bytes = b""
    group: int = 0
    units: tuple[Unit, ...] = ()
    spans: tuple[Span, ...] = ()
    pixels: tuple[Pixels, ...] = ()
    item_ends: tuple[int, ...] = ()  # the position after each item, where another prompt may part from this
    prediction: tuple[int, ...] = ()  # what the answer is expected to resemble; drafts come from it
    is_background: bool = False  # it is prefilled only while none of its owner's other prompts is
    adapter: Adapter | None = None  # its `tower_key` is part of the units' keys already


class Supply(Struct, frozen=True, tag=True):
    """The answer to `Missing`."""

    pixels: tuple[Pixels, ...]


class Abort(Struct, frozen=True, tag=True):
    """Forget the request. It is harmless for one that has ended."""


class Inspect(Struct, frozen=True, tag=True):
    """Ask for `Stats`."""

    flush: bool = False  # first wait for the writes to the store


class Vocabulary(Struct, frozen=True, tag=True):
    """What grammars and snapshots need to know of the tokenizer. It is an engine's first command."""

    tokenizer: str  # as JSON
    end_tokens: tuple[int, ...]


Command = Submit | Supply | Abort | Inspect | Vocabulary


class Ready(Struct, frozen=True, tag=True):
    """The engine has loaded, and serves within these bounds."""

    max_model_len: int
    vocab_size: int
    kv_blocks: int
    kv_cache_mb: float
    encoder_cache_mb: float
    device: str = "cpu"  # its kind
    encoder_cache_rows: int = 0
    state_slots: int = 0  # for recurrent states
    state_mb: float = 0  # their part of `kv_cache_mb`
    most_frame_rows: int | None = None  # of a clip's unit, if the GPU cannot take those of the video budget


class CannotStart(Struct, frozen=True, tag=True):
    """The engine's last event, in place of `Ready`."""

    message: str


class Beat(Struct, frozen=True, tag=True):
    """The engine's loop is alive. While it is `working`, its count of layers run must keep rising."""

    layers: int = 0
    working: bool = False


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's log probabilities, before penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]
    rank: int | None = None  # of the chosen token, where 1 is the likeliest; a remote worker does not say


class Handover(Struct, frozen=True):
    """What another server can now read of a request in the store. `None` for what was not to be there."""

    tokens: int | None  # of the prompt, from its start, whose KV is there
    units: list[bool] | None  # for each one of the submission
    kv_transfer_params: dict[str, Any] | None = None  # a remote worker's own, in place of both


class Work(Struct, frozen=True, array_like=True):
    """The time of the passes that included a request. They may have served others too."""

    encoder_seconds: float
    decoder_seconds: float


class DraftCounts(Struct, frozen=True, array_like=True):
    """The drafts that a token accounts for: itself if accepted, or the rejected ones if it ends its step."""

    accepted: int
    rejected: int
    are_predicted: bool  # they came from the request's prediction


class Token(Struct, frozen=True, tag=True):
    """One generated token, with the request's counts so far."""

    request_id: str
    token: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    encoded_tokens: int | None  # a remote worker does not say
    handover: Handover | None = None  # with the first token of a split request
    work: Work | None = None  # with the first token of a submission
    prompt_logprobs: list[Logprobs] | None = None  # with a choice's first event, from the second token on
    drafts: DraftCounts | None = None
    aligned_rows: list[int] | None = None  # the answer to `SamplingParams.alignment`
    vector: bytes | None = None  # the answer to `SamplingParams.pooling`, as float32


class Missing(Struct, frozen=True, tag=True):
    """The request waits for the pixels of these units."""

    request_id: str
    units: list[Unit]


class Failed(Struct, frozen=True, tag=True):
    """The request has ended without an answer. Others are not affected."""

    request_id: str
    message: str
    field: str | None = None  # of the request, if the fault is the caller's


class Stats(Struct, frozen=True, tag=True):
    """What the engine holds now. With no request open, nothing is pinned and no pixels are held."""

    request_id: str
    running: int
    waiting: int
    pinned_blocks: int
    used_blocks: int  # pinned, or cached for later
    pinned_units: int
    held_pixels: int
    encoder_cache_bytes: int
    generated_tokens: int
    preemptions: int
    evicted_blocks: int
    evicted_units: int
    asked_units: int
    pinned_states: int = 0
    used_states: int = 0  # pinned, or kept as snapshots


class StoreTraffic(Struct, frozen=True, tag=True):
    kind: EntryKind
    direction: Direction
    entries: int
    bytes: int


class StoreFault(Struct, frozen=True, tag=True):
    """A failure of the store, which costs only time. The frontend counts and logs those of every process."""

    fault: Fault
    message: str
    count: int = 1


StoreNote = StoreTraffic | StoreFault
RequestEvent = Token | Missing | Failed | Stats
Event = Ready | CannotStart | Beat | RequestEvent | StoreNote
