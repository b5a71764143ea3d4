"""Send each request through the server's routes, without a socket, as many at once as the engine runs."""

from collections.abc import Iterator

import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace
from tqdm import tqdm

from foveal.errors import quoted
from foveal.media.config import MediaConfig
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.admission import Admission
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.tasks import cancel_on_signals, first_of, gather_in_order
from foveal.server.app import build_app
from foveal.server.config import ServerConfig
from foveal.tools.batch.requests import Request, Requests
from foveal.tools.batch.results import Problem, Reply, Result, Results
from foveal_shared.config import EngineConfig

_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/embeddings",
    *("/v1/rerank", "/v2/rerank", "/rerank", "/score", "/v1/score"),
)


class _Streams(Struct):
    stream: bool | None = None


async def answer_all(
    config: EngineConfig,
    media: MediaConfig,
    server: ServerConfig,
    fork_server: ForkServer,
    requests: Requests,
    results: Results,
) -> None:
    """Answer the pending requests. A lost engine raises `StartError`, and a signal `CancelledError`."""
    cancel_on_signals()
    server = replace(server, disable_access_log=True)
    pending: Iterator[Request] = (request for request in requests if request.id not in results)
    async with start_pipeline(config, media, Admission(), fork_server=fork_server) as pipeline:
        transport = httpx.ASGITransport(build_app(pipeline, server))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://foveal", trust_env=False
        ) as client:
            with tqdm(total=len(requests.ids), initial=len(results), desc="Answered", unit="request") as bar:

                async def work() -> None:
                    for request in pending:
                        results.add(await _answer(client, request))
                        bar.update()

                async def work_together() -> None:
                    await gather_in_order(work() for _ in range(min(config.max_num_seqs, len(requests.ids))))

                await first_of(pipeline.backend.lost(), work_together())


async def _answer(client: httpx.AsyncClient, request: Request) -> Result:
    if problem := request.problem or _problem_of(request):
        return Result(
            request.id, request.custom_id, None, Problem("invalid_line", f"line {request.number}: {problem}")
        )
    reply = await client.post(request.url, content=request.body)
    is_json = reply.headers["content-type"] == "application/json"
    body = msgspec.Raw(reply.content if is_json else msgspec.json.encode(reply.text))
    failure = None
    if reply.is_error:
        error = reply.json()["error"]
        failure = Problem(error["type"], f"line {request.number}: {error['message']}")
    return Result(
        request.id, request.custom_id, Reply(reply.status_code, reply.headers["x-request-id"], body), failure
    )


def _problem_of(request: Request) -> str | None:
    if request.url not in _ROUTES:
        return f"url is {quoted(request.url)}, but must be one of {', '.join(_ROUTES)}"
    try:
        streams = msgspec.json.decode(request.body, type=_Streams).stream
    except (ValueError, RecursionError):
        return None  # the route says what is wrong
    return "body.stream is not supported in a batch; leave it out" if streams else None
