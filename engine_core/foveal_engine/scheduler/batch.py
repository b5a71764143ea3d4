"""All that passes between the scheduler and the runner: a batch one way, a result the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.scheduler.positions import Axes
from foveal_engine.scheduler.token_counts import TokenCounts
from foveal_shared.adapters import Adapter
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import Alignment, Pooling, SamplingParams

# A token that is not known yet: the one that the previous step will draw, or a draft model's guess.
PENDING = -1
NO_STATE = -1  # in place of a slot: the recurrent state before the first token, which is all zeros


@dataclass(frozen=True, slots=True)
class Encode:
    """Take an entry through these stages of the encoder."""

    entry: Entry
    stages: range
    adapter: Adapter | None = None  # only if it changes the tower

    @property
    def shares(self) -> tuple[float, float]:
        """How much of the unit's work is done before these stages, and after them, from 0 to 1."""
        return self.stages.start / self.entry.work.stages, self.stages.stop / self.entry.work.stages

    @property
    def cost(self) -> float:
        return self.entry.work.cost * len(self.stages) / self.entry.work.stages


@dataclass(frozen=True, slots=True)
class Feed:
    """Rows `row` to `row + length` of an entry replace the embeddings of a chunk from `offset` on."""

    entry: Entry
    row: int
    offset: int
    length: int


class LogitsProcessor(Protocol):
    """Applies one request's constraint. Only the runner's thread uses it."""

    error: str | None  # set once it cannot go on; it completes a sentence about the constraint

    def restrict(self, scores: Any, tokens: Sequence[int], start: int) -> None:
        """Rule out, in place, the tokens that may not follow. The answer so far is `tokens[start:]`."""


@dataclass(frozen=True, slots=True)
class Draw:
    """What the sampler needs to choose the token that follows `tokens`.

    `tokens` is the request's own list, so in a batch scheduled ahead it gains the pending token in time.
    """

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]
    prompt_length: int
    processor: LogitsProcessor | None = None
    counts: TokenCounts = field(default_factory=TokenCounts)
    text_start: int = 0  # where the last media end

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(frozen=True, slots=True)
class Score:
    """Asks how likely each of `tokens` is to follow its position of a chunk, from `offset` on."""

    offset: int
    tokens: Sequence[int]
    top: int  # how many of the likeliest tokens to give with each


@dataclass(frozen=True, slots=True)
class Align:
    """Asks where a whole prompt's tokens lie in its chunk's `context`."""

    tokens: Sequence[int]
    alignment: Alignment


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive positions of one request, and what it wants back: a token, scores, or a vector."""

    request_id: str
    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]  # the request's blocks, for each group of layers
    feeds: Sequence[Feed] = ()
    draw: Draw | None = None
    # A token's rotary position is its place plus `shift`, unless `axes` gives every token three.
    shift: int = 0
    axes: Axes | None = None
    context: Entry | None = None  # what its cross-attention reads
    score: Score | None = None
    # The slot with the recurrent state before `start`. A pass only reads it, so a failed one can run again.
    state: int = NO_STATE
    # After so many of its tokens, the pass writes the state to that slot. The counts rise, and the last is
    # that of all the tokens. The slots differ from `state` and from one another.
    saves: Sequence[tuple[int, int]] = ()
    copies: Sequence[tuple[int, int]] = ()  # blocks to copy before the pass, from and to
    align: Align | None = None
    drafts: int = 0  # how many of its tokens are guesses; they follow its one known token
    pool: Pooling | None = None
    adapter: Adapter | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def lacks_drafts(self) -> bool:
        return bool(self.drafts) and self.tokens[1] == PENDING

    def with_drafts(self, drafts: Sequence[int]) -> "Chunk":
        """The chunk with these drafts. Once it has its slots, they may be fewer than before, but no more."""
        saves = self.saves[: 1 + len(drafts)]
        return replace(self, tokens=[self.tokens[0], *drafts], saves=saves, drafts=len(drafts))

    def single_steps(self) -> list["Chunk"]:
        """Split a chunk with drafts into the chunks of one token that it stands for."""
        slots = [[(1, slot)] for _, slot in self.saves] or [[]] * len(self.tokens)
        return [
            replace(self, start=self.start + place, tokens=(token,), saves=saves, drafts=0)
            for place, (token, saves) in enumerate(zip(self.tokens, slots, strict=True))
        ]

    @property
    def entries(self) -> list[Entry]:
        return [self.context] if self.context else [feed.entry for feed in self.feeds]


@dataclass(slots=True)
class Batch:
    """One step's work. Encodes run first, so a chunk may be fed by a unit that the same step finishes."""

    encodes: list[Encode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    skipped: list[Chunk] = field(default_factory=list)  # of requests that only encode; these are not run

    def __bool__(self) -> bool:
        return bool(self.encodes or self.chunks or self.skipped)

    def after(self, result: "Result") -> "Batch":
        """Replace this batch's `PENDING` tokens by those that were drawn, and leave out failed requests."""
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
    aligned_rows: list[int] | None = None


@dataclass(slots=True)
class Result:
    """What a step gave, by request id. Errors hold their message."""

    samples: dict[str, Sample] = field(default_factory=dict)
    accepted: dict[str, list[Sample]] = field(default_factory=dict)  # the drafts that come before a sample
    drafted: dict[str, int] = field(default_factory=dict)  # how many were checked, where a model makes drafts
    scores: dict[str, list[Logprobs]] = field(default_factory=dict)
    vectors: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    failed_requests: dict[str, str] = field(default_factory=dict)
    failed_entries: dict[Entry, str] = field(default_factory=dict)
    stuck: dict[str, str] = field(default_factory=dict)  # the requests whose constraints cannot go on
    refused_adapters: dict[Adapter, str] = field(default_factory=dict)  # these could not be loaded
    # The failed requests whose cause was the device's memory. A shorter chunk may fit.
    out_of_memory: set[str] = field(default_factory=set)
    # By the host's clock, so on a GPU the encoder's last kernels count as the decoder's.
    encoder_seconds: float = 0
    decoder_seconds: float = 0
