"""SGLang takes expanded token ids, the processor's tensors, and the ranges of the rows without markers."""

from collections.abc import Iterable, Sequence

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from packaging.version import InvalidVersion, Version
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc

from foveal.backends.remote.dialect import (
    KV_TRANSFER,
    Attempt,
    Description,
    Progress,
    TensorDialect,
    described,
    float_type,
    listed_logprobs,
    same_named,
)
from foveal.backends.remote.tensors import Parts, field, joined, values_in, with_tensors
from foveal.errors import quoted
from foveal.inputs.grammars.tags import pattern_of
from foveal.inputs.prompt import ItemRange, Range
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint
from foveal.models.families.tensors import ItemTiles
from foveal.runtime.admission import MIB

_LAST_TO_LOSE_GRIDS = Version("1.0.1")
# SGLang's classes for these model types need what the protocol cannot carry, and its scheduler dies without.
_NEEDS = {"gemma3": "the ids of an image's markers", "llava": "a prompt that is not expanded"}


class Sglang(TensorDialect):
    name, service = "SGLang", "/sglang.grpc.scheduler.SglangScheduler"
    most_bytes = 256 * MIB

    def __init__(self, channel: grpc.aio.Channel, checkpoint: Checkpoint) -> None:
        super().__init__(channel, checkpoint)
        self._stub = sglang_scheduler_pb2_grpc.SglangSchedulerStub(channel)
        self._dtype = "float32"
        self._version: str | None = None  # until the worker has answered

    async def describe(self) -> Description:
        model = await self._stub.GetModelInfo(pb.GetModelInfoRequest())
        server = await self._stub.GetServerInfo(pb.GetServerInfoRequest())
        self._dtype = float_type(server.server_args.fields["multimodal_encoder_dtype"].string_value)
        self._version = server.sglang_version
        return described(model)

    async def health_error(self) -> str | None:
        answer = await self._stub.HealthCheck(pb.HealthCheckRequest())
        return None if answer.healthy else str(answer.message)

    async def abort(self, request_id: str) -> None:
        await self._stub.Abort(pb.AbortRequest(request_id=request_id))

    async def adapter_id(self, name: str) -> str:
        try:
            listed = await self._stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest())
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            raise self._cannot_carry("model", "this worker's servicer lists no LoRA adapters") from None
        for adapter in listed.loaded_adapters:
            if adapter.lora_name == name:
                return str(adapter.lora_id)
        raise self._cannot_carry("model", f"it has no adapter {quoted(name)}; add that to its --lora-paths")

    def check(self, attempt: Attempt) -> None:
        super().check(attempt)
        sampling, items = attempt.sampling, attempt.prompt.items
        if sampling.seed is not None and sampling.temperature:
            raise self._cannot_carry("seed")
        if attempt.generated and sampling.repetition_penalty != 1:  # it need not count the prompt's tokens
            raise self._cannot_resume("repetition_penalty")
        self._custom_params(attempt)
        self._bootstrap(attempt)
        self._check_only_images(items)
        for item in items:
            if cause := self._why_not(item):
                raise self._cannot_carry(item.part.param, f"{cause}; use a vLLM worker")
        self._check_tensors(attempt, self._dtype)

    def assemble(self, attempt: Attempt, tiles: Sequence[ItemTiles], /) -> bytes:
        request = pb.GenerateRequest(
            request_id=attempt.id,
            tokenized=pb.TokenizedInput(input_ids=[*attempt.prompt.tokens, *attempt.generated]),
            sampling_params=self._sampling(attempt),
            return_logprob=attempt.sampling.logprobs is not None,
            logprob_start_len=-1,  # none for the prompt, which would turn its prefix cache off
            top_logprobs_num=attempt.sampling.logprobs,
            disaggregated_params=self._bootstrap(attempt),
            lora_id=attempt.adapter_id,
            stream=True,
        )
        images = field(request, "mm_inputs", self._images(attempt, tiles)) if tiles else []
        return joined([request.SerializeToString(), *images])

    def assemble_embedding(self, attempt: Attempt) -> bytes:
        tokens = pb.TokenizedInput(input_ids=attempt.prompt.tokens)
        request = pb.EmbedRequest(
            request_id=attempt.id, tokenized=tokens, sampling_params=self._sampling(attempt)
        )
        return bytes(request.SerializeToString())

    def read_vector(self, message: bytes) -> Sequence[float]:
        return list(pb.EmbedResponse.FromString(message).embedding)

    def read(self, message: bytes) -> Progress:
        response = pb.GenerateResponse.FromString(message)
        if response.HasField("complete"):
            return Progress(finish_reason=response.complete.finish_reason)
        chunk = response.chunk
        return Progress(chunk.token_ids, listed_logprobs(chunk.output_logprobs), chunk.cached_tokens)

    def _why_not(self, image: Item) -> str | None:
        if needed := _NEEDS.get(self._checkpoint.info.model_type):
            return f"for this model it needs {needed}, which its protocol has no place for"
        if image.plan.spans[0].grid and self._version is not None and _loses_grids(self._version):
            return f"its version {quoted(self._version)} gives a picture wrong M-RoPE positions"
        return None

    def _custom_params(self, attempt: Attempt) -> Struct | None:
        """Put `vllm_xargs` in a protobuf `Struct`, which holds JSON with every number as a double."""
        params = Struct()
        for key, value in attempt.xargs.items():
            try:
                (entry := Struct()).update({key: value})
                if MessageToDict(entry)[key] != value:
                    raise ValueError("it would be rounded")
                params.MergeFrom(entry)
            except (TypeError, ValueError) as error:
                raise self._cannot_carry(
                    f"vllm_xargs.{key}", "it is not JSON that doubles can hold"
                ) from error
        return params or None

    def _bootstrap(self, attempt: Attempt) -> pb.DisaggregatedParams | None:
        given, params = attempt.extra_args.get(KV_TRANSFER) or {}, pb.DisaggregatedParams()
        for key, value in given.items():
            try:
                params.MergeFrom(pb.DisaggregatedParams(**{key: value}))
            except (TypeError, ValueError) as error:
                cause = "it takes bootstrap_host as text, and bootstrap_port and bootstrap_room in 31 bits"
                raise self._cannot_carry(f"{KV_TRANSFER}.{key}", cause) from error
        return params if given else None

    def _images(self, attempt: Attempt, tiles: Sequence[ItemTiles]) -> Parts:
        first = attempt.prompt.items[0]
        ranges = _patch_ranges(attempt.prompt.item_ranges)
        inputs = pb.MultimodalInputs(
            im_token_id=first.plan.row_token,
            mm_placeholders=[pb.PlaceholderRange(offset=start, length=length) for start, length in ranges],
        )
        return with_tensors(inputs, pb.TensorData, self._packer(first).whole(tiles, values_in(self._dtype)))

    def _sampling(self, attempt: Attempt) -> pb.SamplingParams:
        sampling = attempt.sampling
        params = pb.SamplingParams(
            n=1,
            **same_named(sampling),
            top_k=sampling.top_k or -1,
            logit_bias={str(token): bias for token, bias in (sampling.logit_bias or {}).items()},
            max_new_tokens=sampling.max_tokens,
            min_new_tokens=sampling.min_tokens,
            no_stop_trim=True,
            custom_params=self._custom_params(attempt),
        )
        if (form := attempt.form) and form.kind in ("regex", "choice"):
            params.regex = pattern_of(form)
        elif form:
            setattr(params, "json_schema" if form.kind == "schema" else "structural_tag", form.text)
        return params


def _loses_grids(version: str) -> bool:
    """Its scheduler looks for the image token after replacing that, so it places the rows like text."""
    try:
        return Version(version) <= _LAST_TO_LOSE_GRIDS
    except InvalidVersion:
        return True


def _patch_ranges(item_ranges: Iterable[ItemRange]) -> list[Range]:
    """List the ranges without their markers, since SGLang writes rows over every position of a range."""
    return [run for item_range in item_ranges for run in item_range.patches or (item_range.whole,)]
