"""TensorRT-LLM takes unexpanded token ids and image files, and runs the model's processor itself."""

from collections.abc import Sequence

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated import trtllm_service_pb2_grpc

from foveal.backends.remote.dialect import KV_TRANSFER, Attempt, Description, Dialect, Progress, logprobs_of
from foveal.backends.remote.pictures import Pictures
from foveal.inputs.grammars.tags import pattern_of
from foveal.inputs.prompt import PreparedPrompt
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint
from foveal.runtime.admission import MIB
from foveal_shared.constraints import PortableGrammar

_Guide = pb.GuidedDecodingParams


class Trtllm(Dialect[bytes]):
    name, service = "TensorRT-LLM", "/trtllm.TrtllmService"
    most_bytes = 32 * MIB

    def __init__(self, channel: grpc.aio.Channel, checkpoint: Checkpoint) -> None:
        super().__init__(channel, checkpoint)
        self._stub = trtllm_service_pb2_grpc.TrtllmServiceStub(channel)
        self._biased = checkpoint.info.vocab_size  # the length that it wants of a bias

    async def describe(self) -> Description:
        """Its `vocab_size` leaves out added tokens and padding, so it is not compared with the model's."""
        model = await self._stub.GetModelInfo(pb.GetModelInfoRequest())
        self._biased = model.vocab_size or self._biased
        return Description(names=(model.model_id,), context=model.max_seq_len)

    async def health_error(self) -> str | None:
        status: str = (await self._stub.HealthCheck(pb.HealthCheckRequest())).status
        return None if status == "OK" else status

    async def abort(self, request_id: str) -> None:
        await self._stub.Abort(pb.AbortRequest(request_id=request_id))

    def check(self, attempt: Attempt) -> None:
        super().check(attempt)
        self._check_no_xargs(attempt)
        if attempt.extra_args.get(KV_TRANSFER):
            raise self._cannot_carry(
                KV_TRANSFER, "its servicer returns nothing that a second worker could use"
            )
        if attempt.sampling.logit_bias and self._biased != self._checkpoint.info.vocab_size:
            raise self._cannot_carry(
                "logit_bias", "for this model it takes a bias of another length than the logits"
            )
        self._check_only_images(attempt.prompt.items)
        for param in (param for item in attempt.prompt.items for param in item.part.stated.values()):
            raise self._cannot_carry(param, "it resizes for itself, with the model's own options")

    async def media(self, item: Item, pictures: Pictures) -> bytes:
        return await pictures.file(item)

    def assemble(self, attempt: Attempt, files: Sequence[bytes], /) -> bytes:
        sampling, biases = attempt.sampling, attempt.sampling.logit_bias
        if files:
            self.check_size(attempt, sum(map(len, files)))
            self._check_that_text_stays_text(attempt.prompt)
        return pb.GenerateRequest(
            request_id=attempt.id,
            tokenized=pb.TokenizedInput(input_token_ids=[*attempt.prompt.unexpanded, *attempt.generated]),
            multimodal_input=pb.MultimodalInput(image_data=files) if files else None,
            sampling_config=_sampling(attempt),
            output_config=pb.OutputConfig(
                logprobs=None if sampling.logprobs is None else max(sampling.logprobs, 1),
                exclude_input_from_output=True,
            ),
            max_tokens=sampling.max_tokens,
            streaming=True,
            guided_decoding=_guide(attempt.form) if attempt.form else None,
            embedding_bias=[biases.get(token, 0) for token in range(self._biased)] if biases else (),
            stop_token_ids=sampling.stop_token_ids,
            ignore_eos=sampling.ignore_eos,
            include_stop_token_in_output=True,
        ).SerializeToString()

    def assemble_embedding(self, attempt: Attempt) -> bytes:
        tokens = pb.TokenizedInput(input_token_ids=attempt.prompt.tokens)
        return bytes(pb.EmbedRequest(request_id=attempt.id, tokenized=tokens).SerializeToString())

    def read_vector(self, message: bytes) -> Sequence[float]:
        return list(pb.EmbedResponse.FromString(message).embedding)

    def read(self, message: bytes) -> Progress:
        response = pb.GenerateResponse.FromString(message)
        if response.HasField("complete"):
            return Progress(finish_reason=response.complete.finish_reason.replace("stop_word", "stop"))
        chunk = response.chunk
        logprobs = [
            logprobs_of(entry.logprob, ((top.token_id, top.logprob) for top in entry.top_logprobs))
            for entry in chunk.logprobs
        ]
        return Progress(chunk.token_ids, logprobs, chunk.cached_tokens)

    def _check_that_text_stays_text(self, prompt: PreparedPrompt) -> None:
        """Refuse typed special tokens. With images, the worker decodes the ids and tokenizes them again."""
        tokenizer = self._checkpoint.tokenizer
        readings = prompt.unexpanded, tokenizer.encode(tokenizer.decode_long(prompt.unexpanded))
        ours, theirs = ([token for token in ids if token in tokenizer.special_tokens] for ids in readings)
        if ours != theirs:
            cause = "its text spells a special token, which beside an image would be read as that token"
            raise self._cannot_carry(prompt.param, cause)


def _sampling(attempt: Attempt) -> pb.SamplingConfig:
    """Translate the parameters. A limit or a penalty that changes nothing is left unset."""
    sampling = attempt.sampling
    counts = sampling.presence_penalty or sampling.frequency_penalty  # these two count only the answer
    return pb.SamplingConfig(
        beam_width=1,
        num_return_sequences=1,
        temperature=sampling.temperature,
        top_p=sampling.top_p if sampling.top_p < 1 else None,
        top_k=sampling.top_k or None,
        min_p=sampling.min_p or None,
        presence_penalty=sampling.presence_penalty or None,
        frequency_penalty=sampling.frequency_penalty or None,
        prompt_ignore_length=len(attempt.prompt.tokens) if counts else None,
        repetition_penalty=None if sampling.repetition_penalty == 1 else sampling.repetition_penalty,
        seed=None if sampling.seed is None else sampling.seed % 2**64,
        min_tokens=sampling.min_tokens or None,
    )


def _guide(form: PortableGrammar) -> pb.GuidedDecodingParams:
    if form.kind in ("regex", "choice"):
        return _Guide(guide_type=_Guide.GUIDE_TYPE_REGEX, guide=pattern_of(form))
    kind = _Guide.GUIDE_TYPE_JSON_SCHEMA if form.kind == "schema" else _Guide.GUIDE_TYPE_STRUCTURAL_TAG
    return _Guide(guide_type=kind, guide=form.text)
