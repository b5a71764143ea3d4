"""The routes that only report: `/v1/models`, `/health` and `/metrics`."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response

from foveal.server.error_shapes import json_response
from foveal.server.service import Service


async def models(service: Service, request: Request) -> Response:
    card = {"id": service.model_name, "object": "model", "created": service.started, "owned_by": "foveal"}
    context = {"max_model_len": service.pipeline.backend.max_model_len}
    return json_response({"object": "list", "data": [card | context]})


async def health(service: Service, request: Request) -> Response:
    can_serve, report = service.pipeline.backend.health()
    return json_response(report, 200 if can_serve else 503)


async def metrics(service: Service, request: Request) -> Response:
    await service.pipeline.backend.measure()
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(service.pipeline.metrics.registry), media_type=media_type)
