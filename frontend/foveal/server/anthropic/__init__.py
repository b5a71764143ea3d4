"""Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from foveal.server.anthropic.reply import MessageWriter
from foveal.server.anthropic.request import read_request
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Reader
from foveal.server.service import Service


async def messages(service: Service, exchange: Exchange) -> None:
    """As with Anthropic, `max_tokens` may exceed the room that is left. Agents always send a large one."""
    reader = Reader()
    body, prompt, params = await exchange.read(read_request, reader, service.pipeline, exchange.body)
    async with service.generate(exchange, body, [prompt], params, clip_max_tokens=True) as generation:
        writer = MessageWriter(service.model_name, generation, params.max_tokens, reader.remarks)
        await (writer.stream(exchange) if body.stream else writer.whole(exchange))


async def count_tokens(service: Service, exchange: Exchange) -> None:
    reader = Reader()
    body, prompt, _ = await exchange.read(read_request, reader, service.pipeline, exchange.body)
    service.check_model(body.model)
    prepared = await service.pipeline.prepare(exchange.reservation, prompt)
    await exchange.reply({"input_tokens": len(prepared.tokens), **reader.remarks})
