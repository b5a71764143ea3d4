"""All that passes between the scheduler and the runner: a batch one way, a result the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.scheduler.positions import Axes
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import SamplingParams

PENDING = -1  # in a batch that is scheduled ahead: the token that the step before it will draw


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


class LogitsProcessor(Protocol):
    """One request's constraint, as it stands. Only the runner's thread uses it."""

    error: str | None  # set once it cannot go on; it completes a sentence about the constraint

    def restrict(self, scores: Any, tokens: Sequence[int], start: int) -> None:
        """Rule out, in place, what may not follow. The answer so far is `tokens[start:]`."""


@dataclass(frozen=True, slots=True)
class Draw:
    """What the sampler needs to choose the token that follows `tokens`.

    They are the request's own list, so in a batch scheduled ahead they gain the pending token in time.
    """

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]
    prompt_length: int
    processor: LogitsProcessor | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive positions of one request. The chunk that reaches its last token also draws the next."""

    request_id: str
    start: int
    tokens: Sequence[int]
    blocks: Sequence[int]
    feeds: Sequence[Feed]
    draw: Draw | None
    # A token's rotary position is its place plus `shift`, unless `axes` gives every token three.
    shift: int = 0
    axes: Axes | None = None
    context: Entry | None = None  # what its cross-attention reads

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def entries(self) -> list[Entry]:
        return [self.context] if self.context else [feed.entry for feed in self.feeds]


@dataclass(slots=True)
class Batch:
    """One step. Encodes run first, so a chunk may be fed by a unit that is finished in the same step."""

    encodes: list[Encode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    skipped: list[Chunk] = field(default_factory=list)  # of requests that only encode; the runner leaves them

    def __bool__(self) -> bool:
        return bool(self.encodes or self.chunks or self.skipped)

    def after(self, result: "Result") -> "Batch":
        """This batch of `PENDING` tokens with those that were drawn. A request that failed is left out."""
        chunks = [
            replace(chunk, tokens=(sample.token,))
            for chunk in self.chunks
            if (sample := result.samples.get(chunk.request_id))
        ]
        return Batch(chunks=chunks)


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
    stuck: dict[str, str] = field(default_factory=dict)  # the requests whose processors cannot go on
    # The failed requests whose cause was the device's memory. A shorter chunk may fit.
    out_of_memory: set[str] = field(default_factory=set)
    # By the host's clock, so on a GPU the encoder's last kernels count as the decoder's.
    encoder_seconds: float = 0
    decoder_seconds: float = 0
