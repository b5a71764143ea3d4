"""Stand-ins for the gRPC workers of vLLM, SGLang and TensorRT-LLM, built on their real stubs.

`python -m tests.support.workers KIND FOLDER` runs one as a process, and prints its URL.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
from smg_grpc_proto import (
    sglang_scheduler_pb2,
    sglang_scheduler_pb2_grpc,
    trtllm_service_pb2,
    trtllm_service_pb2_grpc,
    vllm_engine_pb2,
    vllm_engine_pb2_grpc,
)

CONTEXT = 30_000
_FIRST_PLAIN, _PLAIN = 50, 199  # tokens, in the tiny tokenizers


def counting(last, count):
    """The default answer. Each token follows from the one before, on any kind of worker."""
    return [_FIRST_PLAIN + (last - _FIRST_PLAIN + step) % _PLAIN for step in range(1, count + 1)]


def vector_of(ids):
    """The default embedding."""
    return [float(len(ids)), sum(ids) / 100, -7.0, 5.0]


class StandIn:
    """A fake worker that records every request. A test may set any attribute at any time."""

    def __init__(self, folder, **settings):
        config = json.loads(Path(folder, "config.json").read_text())
        self.model = {
            "model_path": f"/models/{Path(folder).name}",
            "model_type": config["model_type"],
            "vocab_size": config.get("text_config", config)["vocab_size"],
            "max_context_length": CONTEXT,
        }
        self.info = {}  # what vLLM or SGLang reports of its server
        self.requests, self.aborted, self.open, self.sent = [], [], 0, 0
        self.healthy, self.cached, self.pause, self.port = True, 0, 0, 0
        self.hold_at = None  # after so many tokens of an answer, it waits for `release`
        self.release = asyncio.Event()
        self.answer = lambda request: counting(self.ids(request)[-1], self.most(request))
        self.embed, self.adapters = vector_of, {}  # SGLang's ids, by name
        self.before = None  # a coroutine function of the request and its context
        self.finish_reason, self.transfer = None, None
        vars(self).update(settings)

    @property
    def url(self):
        return f"{self.kind}://127.0.0.1:{self.port}"

    async def start(self):
        self._server = grpc.aio.server(options=[("grpc.max_receive_message_length", self.limit)])
        self.register(self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        await self._server.start()
        return self

    async def stop(self, grace=None):
        await self._server.stop(grace)

    async def Generate(self, request, context):
        self.requests.append(request)
        self.open += 1
        try:
            if self.before:
                await self.before(request, context)
            tokens = self.answer(request)
            for number, token in enumerate(tokens):
                if number == self.hold_at:
                    await self.release.wait()
                await asyncio.sleep(self.pause)
                self.sent += 1
                yield self.pb.GenerateResponse(chunk=self.chunk(request, token))
                if self.stops_at(request, token):
                    tokens = tokens[: number + 1]
                    break
            is_full = len(tokens) == self.most(request)
            complete = self.pb.GenerateComplete(
                finish_reason=self.finish_reason or ("length" if is_full else "stop")
            )
            if self.transfer:
                complete.kv_transfer_params_json = json.dumps(self.transfer)
            yield self.pb.GenerateResponse(complete=complete)
        finally:
            self.open -= 1

    async def Embed(self, request, context):
        self.requests.append(request)
        if self.before:
            await self.before(request, context)
        return self.pb.EmbedResponse(embedding=self.embed(self.ids(request)))

    async def GetModelInfo(self, request, context):
        return self.pb.GetModelInfoResponse(**self.model)

    async def HealthCheck(self, request, context):
        return self.pb.HealthCheckResponse(healthy=self.healthy, message="" if self.healthy else "draining")

    async def Abort(self, request, context):
        self.aborted += getattr(request, "request_ids", None) or [request.request_id]
        return self.pb.AbortResponse()

    def ids(self, request):
        return list(request.tokenized.input_ids)

    def chunk(self, request, token):
        logprobs = None
        if (count := self.alternatives(request)) is not None:
            ids, values = zip(*self.top(token, count), strict=True) if count else ((), ())
            tops = [{"token_ids": ids, "values": values}] if count else []
            logprobs = {"token_ids": [token], "token_logprobs": [-9], "top_logprobs": tops}
        return {"token_ids": [token], "cached_tokens": self.cached, "output_logprobs": logprobs}

    def top(self, token, count):
        """The top logprobs, which never include the sampled token."""
        return [(60 + rank, -1 - rank / 4) for rank in range(count)]


class Vllm(StandIn, vllm_engine_pb2_grpc.VllmEngineServicer):
    kind, pb, limit = "vllm", vllm_engine_pb2, -1
    register = vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server

    async def GetServerInfo(self, request, context):
        return self.pb.GetServerInfoResponse(**self.info)

    def most(self, request):
        return request.sampling_params.max_tokens

    def stops_at(self, request, token):
        return token in request.sampling_params.stop_token_ids

    def alternatives(self, request):
        return request.sampling_params.logprobs if request.sampling_params.HasField("logprobs") else None

    def top(self, token, count):
        return [(token, -9), *super().top(token, count)][:count]


class Sglang(StandIn, sglang_scheduler_pb2_grpc.SglangSchedulerServicer):
    kind, pb, limit = "sglang", sglang_scheduler_pb2, 256 * 2**20
    register = sglang_scheduler_pb2_grpc.add_SglangSchedulerServicer_to_server
    version = "1.0.1+positions"

    async def GetServerInfo(self, request, context):
        return self.pb.GetServerInfoResponse(server_args=self.info, sglang_version=self.version)

    async def ListLoadedLoRAAdapters(self, request, context):
        listed = [{"lora_name": name, "lora_id": id} for name, id in self.adapters.items()]
        return self.pb.ListLoadedLoRAAdaptersResponse(loaded_adapters=listed)

    def most(self, request):
        return request.sampling_params.max_new_tokens

    def stops_at(self, request, token):
        return token in request.sampling_params.stop_token_ids and not request.sampling_params.ignore_eos

    def alternatives(self, request):
        return request.top_logprobs_num if request.return_logprob else None


class Trtllm(StandIn, trtllm_service_pb2_grpc.TrtllmServiceServicer):
    kind, pb, limit = "trtllm", trtllm_service_pb2, 32 * 2**20
    register = trtllm_service_pb2_grpc.add_TrtllmServiceServicer_to_server

    async def GetModelInfo(self, request, context):
        path, size, context = (
            self.model[name] for name in ("model_path", "vocab_size", "max_context_length")
        )
        return self.pb.GetModelInfoResponse(model_id=path, vocab_size=size, max_seq_len=context)

    async def HealthCheck(self, request, context):
        return self.pb.HealthCheckResponse(status="OK" if self.healthy else "draining")

    def ids(self, request):
        return list(request.tokenized.input_token_ids)

    def most(self, request):
        return request.max_tokens

    def stops_at(self, request, token):
        return token in request.stop_token_ids

    def chunk(self, request, token):
        top = [
            {"token_id": candidate, "logprob": value}
            for candidate, value in self.top(token, request.output_config.logprobs)
        ]
        logprobs = [{"token_id": token, "logprob": -9, "top_logprobs": top}] if top else []
        return {"token_ids": [token], "cached_tokens": self.cached, "logprobs": logprobs}


STAND_INS = {kind.kind: kind for kind in (Vllm, Sglang, Trtllm)}


@asynccontextmanager
async def standing_in(folder, *kinds, **settings):
    async with AsyncExitStack() as stack:
        workers = [await STAND_INS[kind](folder, **settings).start() for kind in kinds]
        for worker in workers:
            stack.push_async_callback(worker.stop)
        yield workers


async def _serve(kind, folder):
    async with standing_in(folder, kind, pause=0.002) as (worker,):

        async def announce(request, context):
            print(len(worker.ids(request)), flush=True)

        worker.before = announce
        print(worker.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
