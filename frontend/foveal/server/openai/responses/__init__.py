"""OpenAI's `POST /v1/responses`, and `GET` and `DELETE` of one that was stored."""

import msgspec

from foveal.errors import bad_request
from foveal.runtime.admission import MIB
from foveal.runtime.metrics import Metrics
from foveal.server.exchange import Exchange
from foveal.server.openai.custom_calls import tools_of
from foveal.server.openai.responses.cache import ResponseCache, history_of
from foveal.server.openai.responses.reply import DeletedResponse, Response, ResponseWriter, new_response
from foveal.server.openai.responses.request import (
    PART_TYPES,
    InputFields,
    ItemReader,
    ResponsesRequest,
    read_prompt,
    with_stored_items,
)
from foveal.server.reading.fields import Reader
from foveal.server.reading.parts import PartReader


class Responses:
    def __init__(self, cache_mb: float, metrics: Metrics) -> None:
        self._cache = ResponseCache(int(cache_mb * MIB))
        metrics.caches["responses"] = self._cache.use

    async def create(self, exchange: Exchange) -> None:
        reader, pipeline, owner = exchange.reader, exchange.pipeline, exchange.owner
        body, given = reader.read_both(ResponsesRequest, InputFields, exchange.body)
        parts = PartReader(reader, pipeline.options, given, PART_TYPES)
        items = ItemReader(reader, parts)
        if (previous := given.previous_response_id) is not None:
            earlier = self._cache.find(owner, given.cache_salt, previous, "previous_response_id")
            exchange.reservation.share(previous, earlier.size)
            items.resume(earlier.messages, bool(given.mm_processor_kwargs or given.media_io_kwargs))
        listed = with_stored_items(
            reader, given.input, self._cache.item_finder(owner, given.cache_salt, exchange.reservation)
        )
        await exchange.run(items.read, listed, "input")
        prompt = read_prompt(reader, given, items.messages)
        params = body.params(reader, pipeline.checkpoint.sampling)
        exchange.choose_model(body.model)
        async with exchange.generate([prompt], params) as generation:

            def store(response: Response) -> bool:
                answer = ItemReader(Reader(), parts)
                answer.read(msgspec.to_builtins(response.output), "output")
                history = history_of(
                    [*items.messages, *answer.messages], generation.choices[0].prompt.contents
                )
                return self._cache.add(owner, given.cache_salt, response, history)

            response = new_response(exchange.model_name, body, given, params)
            writer = ResponseWriter(exchange, generation, response, tools_of(prompt), store)
            await (writer.stream() if body.stream else writer.whole())

    async def stored(self, exchange: Exchange) -> None:
        """Send or delete a stored response. These requests have no body, so `cache_salt` is in the URL."""
        name, query = exchange.request.path_params["id"], exchange.request.query_params
        if query.get("stream", "false") != "false":
            raise bad_request("stream", "is not supported for a stored response; leave it out")
        entry = self._cache.find(exchange.owner, query.get("cache_salt"), name, "id")
        if exchange.request.method == "DELETE":
            self._cache.remove(exchange.owner, query.get("cache_salt"), name)
            await exchange.reply(DeletedResponse(name, deleted=True))
        else:
            await exchange.reply_with(entry.response, "application/json")
