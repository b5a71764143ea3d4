"""What Foveal needs of each kind of remote worker's protocol, and what the three kinds share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import grpc
from msgspec import Struct

from foveal.backends.remote.pictures import Pictures
from foveal.backends.remote.tensors import DTYPES
from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.prompt import PreparedPrompt
from foveal.media.item import NOUNS, Plan
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint, ModelInfo
from foveal.models.families.tensors import ItemTiles, Packer
from foveal.models.hub import short_name
from foveal.runtime.admission import MIB
from foveal_shared.constraints import Grammar, PortableGrammar
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import TRANSFER_KEYS, SamplingParams

KV_TRANSFER = "kv_transfer_params"
_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity

Media = TypeVar("Media")


class Description(Struct, frozen=True, kw_only=True):
    """What a worker says of its model. A field that it does not give is empty or 0."""

    names: tuple[str, ...]  # the model's path, and the name that it is served by
    context: int
    model_type: str = ""
    vocab_size: int = 0


def mismatch(theirs: Description, folder: str, ours: ModelInfo) -> str | None:
    """Say how a worker's model differs from ours. Names count, as two tunings may differ in no more."""
    if theirs.model_type not in ("", ours.model_type):
        return f"its model's type is {quoted(theirs.model_type)}, not {ours.model_type}"
    if theirs.vocab_size not in (0, ours.vocab_size):
        return f"its model has {theirs.vocab_size} token ids, not {ours.vocab_size}"
    name, names = short_name(folder), [short_name(given) for given in theirs.names if given]
    if names and name.casefold() not in map(str.casefold, names):
        return (
            f"it serves {quoted(names[0])}, not {quoted(name)}; if they are one model, give the worker "
            f"--served-model-name {quoted(name)}, or give both folders one name"
        )
    return None


class Attempt(Struct, frozen=True):
    """The rest of one choice. A worker gets the tokens so far as the end of the prompt."""

    id: str
    prompt: PreparedPrompt
    generated: tuple[int, ...]
    sampling: SamplingParams  # with the limits that remain
    adapter_id: str = ""  # the chosen worker's

    @property
    def extra_args(self) -> dict[str, Any]:
        return self.sampling.extra_args or {}

    @property
    def xargs(self) -> dict[str, Any]:
        return {key: value for key, value in self.extra_args.items() if key not in TRANSFER_KEYS}

    @property
    def form(self) -> PortableGrammar | None:
        grammar = self.sampling.constraint
        return grammar.form if isinstance(grammar, Grammar) else None


class Progress(Struct, frozen=True):
    """One message from a worker. The last has a finish reason, and no tokens."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    cached_tokens: int = 0
    finish_reason: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    vector: Sequence[float] | None = None  # in the one message that answers `Embed`


class Dialect(ABC, Generic[Media]):
    """The protocol of one kind of worker, on a channel to one worker."""

    name: ClassVar[str]
    service: ClassVar[str]  # the path before `Generate` and `Embed`
    most_bytes: ClassVar[int]  # in a message that its server accepts

    def __init__(self, channel: grpc.aio.Channel, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @abstractmethod
    async def describe(self) -> Description:
        """Ask which model it serves. This does not involve its engine, so a busy worker answers at once."""

    @abstractmethod
    async def health_error(self) -> str | None:
        """Run the worker's own health check, and return its error if it has one."""

    @abstractmethod
    async def abort(self, request_id: str) -> None: ...

    async def adapter_id(self, name: str) -> str:
        """The worker's id for a LoRA adapter that it has loaded. Raises `RequestError`."""
        raise self._cannot_carry("model", "its protocol cannot name a LoRA adapter")

    def check(self, attempt: Attempt) -> None:
        """Raise `RequestError` for the first thing that the protocol cannot carry. No pixel is decoded."""
        pooling = attempt.sampling.pooling
        if pooling and pooling.tokens:
            raise self._cannot_carry(attempt.prompt.param, "its protocol has no reranker's score")
        if pooling and attempt.prompt.adapter:
            raise self._cannot_carry("model", "its protocol cannot name a LoRA adapter for an embedding")
        if pooling and attempt.prompt.items:  # SGLang's has a field for media, which its servicer drops
            raise self._cannot_carry(attempt.prompt.items[0].part.param, "it embeds only text over gRPC")
        if attempt.extra_args.get("ec_transfer_params"):
            raise self._cannot_carry("ec_transfer_params")
        if attempt.form and attempt.form.kind == "none":
            raise self._cannot_carry(attempt.form.text)
        if attempt.generated:
            sampling = attempt.sampling
            if isinstance(sampling.constraint, Grammar):
                raise self._cannot_resume(sampling.constraint.field)
            for penalty in ("presence_penalty", "frequency_penalty"):
                if getattr(sampling, penalty):
                    raise self._cannot_resume(penalty)

    @abstractmethod
    async def media(self, item: Item, pictures: Pictures) -> Media:
        """Make what `assemble` needs of an item."""

    @abstractmethod
    def assemble(self, attempt: Attempt, media: Sequence[Media], /) -> bytes:
        """Serialise the request of an attempt that has passed `check`. Raises `RequestError`."""

    @abstractmethod
    def read(self, message: bytes) -> Progress: ...

    @abstractmethod
    def assemble_embedding(self, attempt: Attempt) -> bytes:
        """Like `assemble`, for an attempt that pools."""

    @abstractmethod
    def read_vector(self, message: bytes) -> Sequence[float]: ...

    def check_size(self, attempt: Attempt, size: int) -> None:
        if size > self.most_bytes:
            param, limit = attempt.prompt.param, f"{self.most_bytes / MIB:.0f} MiB"
            problem = f"would be {size / MIB:.0f} MiB or more for {self.name}, whose limit is {limit}"
            raise RequestError(f"{param} {problem}; send fewer items, or lower max_pixels", param, 413)

    def _check_only_images(self, items: Iterable[Item]) -> None:
        for item in items:
            if item.part.modality != "image":
                raise self._cannot_carry(item.part.param, "it takes only text and images")

    def _check_no_xargs(self, attempt: Attempt) -> None:
        for key in attempt.xargs:
            raise self._cannot_carry(f"vllm_xargs.{key}")

    def _cannot_carry(self, param: str, cause: str = "its protocol has no place for it") -> RequestError:
        return bad_request(param, f"cannot be sent to {self.name}: {cause}")

    def _cannot_resume(self, param: str) -> RequestError:
        return bad_request(param, f"depends on the answer so far, which {self.name} cannot be told")


class TensorDialect(Dialect[ItemTiles]):
    """For remote workers that take an item as tensors, which are made of its tiles."""

    async def media(self, item: Item, pictures: Pictures) -> ItemTiles:
        return await pictures.tiles(item)

    def _check_tensors(self, attempt: Attempt, dtype: str) -> None:
        """Refuse items that have no tensors, or whose tensors would not fit in a message."""
        plans: defaultdict[Packer, list[Plan]] = defaultdict(list)
        for item in attempt.prompt.items:
            plans[self._packer(item)].append(item.plan)
        sizes = (packer.nbytes(packed, DTYPES[dtype].itemsize) for packer, packed in plans.items())
        self.check_size(attempt, sum(sizes))

    def _packer(self, item: Item) -> Packer:
        family, modality = self._checkpoint.family, item.part.modality
        if not (packer := family and family.planners[modality].packer):
            raise self._cannot_carry(item.part.param, f"this model's {NOUNS[modality]} cannot go there")
        return packer


def float_type(reported: str) -> str:
    """The type to send floats in. The worker would round them to the one that it reports anyway."""
    return reported if reported in ("bfloat16", "float16") else "float32"


def same_named(sampling: SamplingParams) -> dict[str, Any]:
    """The parameters that vLLM's and SGLang's protocols take unchanged."""
    penalties = "presence_penalty", "frequency_penalty", "repetition_penalty"
    names = "temperature", "top_p", "min_p", "stop_token_ids", "ignore_eos", *penalties
    return {name: getattr(sampling, name) for name in names}


def described(model: Any) -> Description:
    """Read a `GetModelInfoResponse`, which vLLM's protocol and SGLang's define alike."""
    return Description(
        names=(model.model_path, model.served_model_name),
        context=model.max_context_length,
        model_type=model.model_type,
        vocab_size=model.vocab_size,
    )


def logprobs_of(chosen: float, top: Iterable[tuple[int, float]]) -> Logprobs:
    ranked = sorted(top, key=lambda pair: -pair[1])
    return Logprobs(
        max(chosen, _LEAST_LOGPROB), [(token, max(value, _LEAST_LOGPROB)) for token, value in ranked]
    )


def listed_logprobs(output: Any) -> list[Logprobs]:
    """Read vLLM's or SGLang's `OutputLogProbs`."""
    tops = [zip(top.token_ids, top.values, strict=True) for top in output.top_logprobs]
    return [logprobs_of(value, tops[n] if tops else ()) for n, value in enumerate(output.token_logprobs)]
