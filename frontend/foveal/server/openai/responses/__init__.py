"""OpenAI's `POST /v1/responses`, and `GET` and `DELETE` of one that was stored."""

from starlette.requests import Request
from starlette.responses import Response

from foveal.errors import RequestError
from foveal.runtime.admission import MIB
from foveal.runtime.metrics import Metrics
from foveal.server.exchange import Exchange
from foveal.server.middleware import OWNER
from foveal.server.openai.responses.cache import ResponseCache, history_of
from foveal.server.openai.responses.reply import ResponseWriter
from foveal.server.openai.responses.request import InputFields, ItemReader, ResponsesRequest, read_prompt
from foveal.server.reading.fields import Reader
from foveal.server.reading.parts import PartReader
from foveal.server.service import Json, Service
from foveal.server.writing import error_response, json_response


class Responses:
    def __init__(self, memory_mb: float, metrics: Metrics) -> None:
        self._memory = ResponseCache(int(memory_mb * MIB))
        metrics.caches["responses"] = self._memory.use

    async def create(self, service: Service, exchange: Exchange) -> None:
        reader, pipeline, owner = Reader(), service.pipeline, exchange.reservation.owner
        body, given = reader.read_both(ResponsesRequest, InputFields, exchange.body)
        parts = PartReader(reader, pipeline.options, given)
        items = ItemReader(reader, parts)
        if (previous := given.previous_response_id) is not None:
            earlier = self._memory.find(owner, given.cache_salt, previous, "previous_response_id")
            exchange.reservation.share(previous, earlier.size)
            items.resume(
                earlier.messages, new_options=bool(given.mm_processor_kwargs or given.media_io_kwargs)
            )
        await exchange.read(items.read, given.input, "input")
        prompt = read_prompt(reader, given, items.messages)
        params = body.params(reader, pipeline.checkpoint.sampling)
        async with service.generate(exchange, body, [prompt], params) as generation:

            def keep(response: Json) -> bool:
                answer = ItemReader(Reader(), parts)
                answer.read(response["output"], "output")
                history = history_of([*items.messages, *answer.messages], generation.choices[0].prompt.items)
                return self._memory.add(owner, given.cache_salt, response, history)

            echo = {"model": service.model_name, **body.echo(params), **given.echo()}
            writer = ResponseWriter(generation, echo, reader.remarks, keep if body.store else None)
            await (writer.stream(exchange) if body.stream else writer.whole(exchange))

    async def stored(self, service: Service, request: Request) -> Response:
        """There is no body, so a salt is a parameter of the URL."""
        name = request.path_params["id"]
        place = request.scope.get(OWNER, b""), request.query_params.get("cache_salt"), name
        try:
            if request.query_params.get("stream", "false") != "false":
                raise RequestError("stream is not supported for a stored response; leave it out", "stream")
            entry = self._memory.find(*place, "id")
        except RequestError as error:
            return error_response(error, request.url.path)
        if request.method != "DELETE":
            return Response(entry.response, media_type="application/json")
        self._memory.remove(*place)
        return json_response({"id": name, "object": "response", "deleted": True})
