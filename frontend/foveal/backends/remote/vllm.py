"""vLLM takes expanded token ids, tensors, and each item's whole range and hash."""

import json
from collections import Counter
from collections.abc import Sequence

import grpc
import msgspec
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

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
from foveal.errors import bad_request
from foveal.inputs.prompt import PreparedPrompt
from foveal.media.item import Modality
from foveal.media.transforms.resize import NORMALIZATION_KEYS
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint
from foveal.models.families.tensors import ItemTiles
from foveal_shared.keys import digest
from foveal_shared.sampling import MAX_LOGPROBS

_MODALITIES = {"image": common_pb2.IMAGE, "video": common_pb2.VIDEO}
_INT32 = 2**31 - 1


class Vllm(TensorDialect):
    name, service = "vLLM", "/vllm.grpc.engine.VllmEngine"
    most_bytes = _INT32  # its server sets no limit, so this is protobuf's

    def __init__(self, channel: grpc.aio.Channel, checkpoint: Checkpoint) -> None:
        super().__init__(channel, checkpoint)
        self._stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        self.server = pb.GetServerInfoResponse()

    async def describe(self) -> Description:
        model = await self._stub.GetModelInfo(pb.GetModelInfoRequest())
        self.server = await self._stub.GetServerInfo(pb.GetServerInfoRequest())
        return described(model)

    async def health_error(self) -> str | None:
        answer = await self._stub.HealthCheck(pb.HealthCheckRequest())
        return None if answer.healthy else str(answer.message)

    async def abort(self, request_id: str) -> None:
        await self._stub.Abort(pb.AbortRequest(request_ids=[request_id]))

    def check(self, attempt: Attempt) -> None:
        super().check(attempt)
        self._check_no_xargs(attempt)
        self._transfer_json(attempt)
        self._check_tensors(attempt, self._dtype)
        items = attempt.prompt.items
        for item in items:
            self._check_item(item)
        counts = Counter[str](item.part.modality for item in items)
        for modality, _, most in (pair.partition("=") for pair in self.server.mm_item_limits.split(",")):
            if most.isdecimal() and counts[modality] > int(most):
                problem = f"has {counts[modality]} {modality}s, above vLLM's --limit-mm-per-prompt of {most}"
                raise bad_request(attempt.prompt.param, problem)

    def assemble(self, attempt: Attempt, tiles: Sequence[ItemTiles], /) -> bytes:
        prompt = attempt.prompt
        request = pb.GenerateRequest(
            request_id=attempt.id,
            tokenized=pb.TokenizedInput(input_ids=[*prompt.tokens, *attempt.generated]),
            sampling_params=_sampling(attempt),
            stream=True,
            kv_transfer_params_json=self._transfer_json(attempt),
        )
        parts: Parts = [request.SerializeToString()]
        for number, modality in enumerate(dict.fromkeys(item.part.modality for item in prompt.items)):
            parts += field(
                request, "extra_mm_inputs" if number else "mm_inputs", self._batch(prompt, tiles, modality)
            )
        return joined(parts)

    def assemble_embedding(self, attempt: Attempt) -> bytes:
        tokens = pb.TokenizedInput(input_ids=attempt.prompt.tokens)
        return bytes(pb.EmbedRequest(request_id=attempt.id, tokenized=tokens).SerializeToString())

    def read_vector(self, message: bytes) -> Sequence[float]:
        return list(pb.EmbedResponse.FromString(message).embedding)

    def read(self, message: bytes) -> Progress:
        response = pb.GenerateResponse.FromString(message)
        if response.HasField("complete"):
            transfer = response.complete.kv_transfer_params_json
            params = json.loads(transfer) if transfer else None
            return Progress(finish_reason=response.complete.finish_reason, kv_transfer_params=params)
        chunk = response.chunk
        return Progress(chunk.token_ids, listed_logprobs(chunk.output_logprobs), chunk.cached_tokens)

    @property
    def _dtype(self) -> str:
        server = self.server
        return "uint8" if server.mm_device_do_normalize else float_type(server.multimodal_encoder_dtype)

    def _check_item(self, item: Item) -> None:
        if self.server.mm_device_do_normalize:
            for name in NORMALIZATION_KEYS & item.part.stated.keys():
                cause = "it normalises for itself, unless it has --no-mm-device-do-normalize"
                raise self._cannot_carry(item.part.stated[name], cause)
        rows, most = sum(item.plan.unit_rows), self.server.mm_encoder_budget
        if 0 < most < rows:  # it would wait in the worker's queue for ever
            problem = f"would be {rows} tokens, above vLLM's encoder budget of {most}; lower max_pixels"
            raise bad_request(item.part.param, problem)

    def _transfer_json(self, attempt: Attempt) -> str | None:
        params = attempt.extra_args.get(KV_TRANSFER) or {}
        for key, value in params.items():
            try:
                json.dumps({key: value}, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise self._cannot_carry(f"{KV_TRANSFER}.{key}", "it is not JSON") from error
        return json.dumps(params) if params else None

    def _batch(self, prompt: PreparedPrompt, tiles: Sequence[ItemTiles], modality: Modality) -> Parts:
        places = [place for place, item in enumerate(prompt.items) if item.part.modality == modality]
        items, ranges = [prompt.items[n] for n in places], [prompt.item_ranges[n].whole for n in places]
        sliced = self._packer(items[0]).sliced([tiles[n] for n in places], values_in(self._dtype))
        inputs = pb.MultimodalInputs(
            im_token_id=items[0].plan.row_token,
            mm_placeholders=[pb.PlaceholderRange(offset=start, length=length) for start, length in ranges],
            mm_hashes=map(_hash, items),
            batched_keys=sliced.batched,
            flat_keys=sliced.flat,
            keep_on_cpu_keys=[key for key in sliced.tensors if _is_on_cpu(key)],
            modality=_MODALITIES[modality],
        )
        return with_tensors(inputs, pb.TensorData, sliced.tensors)


def _is_on_cpu(key: str) -> bool:
    """Shapes and counts are read by Python. A tensor with a value for each pixel or patch goes to the GPU."""
    return not key.startswith("pixel_")


def _hash(item: Item) -> str:
    """Hash an item. The worker caches all its tensors under this, so a clip's timing is included."""
    return digest(item.key, repr(item.plan.unit_seconds).encode()).hex()


def _sampling(attempt: Attempt) -> pb.SamplingParams:
    sampling = attempt.sampling
    params = pb.SamplingParams(
        n=1,
        **same_named(sampling),
        top_k=sampling.top_k,
        logit_bias=sampling.logit_bias,
        seed=None if sampling.seed is None else sampling.seed % _INT32,
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        # The servicer gives the token that was drawn one of these places, however unlikely it is.
        logprobs=None if sampling.logprobs is None else min(sampling.logprobs + 1, MAX_LOGPROBS),
    )
    if form := attempt.form:
        params.grammar_from_first_token = True  # where a thought may come first, the form says so itself
        if form.kind == "choice":
            params.choice.choices.extend(msgspec.json.decode(form.text))
        else:
            setattr(
                params, {"schema": "json_schema", "tag": "structural_tag"}.get(form.kind, "regex"), form.text
            )
    return params
