"""All that passes between the scheduler and the runner: a batch one way, a result the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foveal_engine.cache.encoder import Entry
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class Encode:
    """Take an entry through these stages of the encoder."""

    entry: Entry
    stages: range


@dataclass(frozen=True, slots=True)
class Feed:
    """Rows `row` to `row + length` of an entry replace the embeddings of a chunk from `offset` on."""

    entry: Entry
    row: int
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Draw:
    """What the sampler needs to choose the token that follows `tokens`."""

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]
    prompt_length: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive positions of one request. The chunk that reaches its last token also draws the next."""

    request_id: str
    start: int
    tokens: Sequence[int]
    blocks: Sequence[int]
    feeds: Sequence[Feed]
    draw: Draw | None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class Batch:
    """One step. Encodes run first, so a chunk may be fed by a unit that is finished in the same step."""

    encodes: list[Encode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.encodes or self.chunks)


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprobs: Logprobs | None = None


@dataclass(slots=True)
class Result:
    """What a step gave, by request id. Errors hold their message."""

    samples: dict[str, Sample] = field(default_factory=dict)
    failed_requests: dict[str, str] = field(default_factory=dict)
    failed_entries: dict[Entry, str] = field(default_factory=dict)
    # The failed requests whose cause was the device's memory. A shorter chunk may fit.
    out_of_memory: set[str] = field(default_factory=set)
