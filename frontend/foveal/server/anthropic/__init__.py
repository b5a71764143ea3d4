"""Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from foveal.server.anthropic.reply import MessageWriter
from foveal.server.anthropic.request import read_request
from foveal.server.exchange import Exchange
from foveal.server.writing import Reply


class InputTokens(Reply):
    input_tokens: int


async def messages(exchange: Exchange) -> None:
    pipeline = exchange.pipeline
    body, prompt, params = await exchange.run(read_request, exchange.reader, pipeline, exchange.body)
    exchange.choose_model(body.model)
    async with exchange.generate([prompt], params) as generation:
        writer = MessageWriter(exchange, generation, params.max_tokens)
        await (writer.stream() if body.stream else writer.whole())


async def count_tokens(exchange: Exchange) -> None:
    body, prompt, _ = await exchange.run(read_request, exchange.reader, exchange.pipeline, exchange.body)
    exchange.choose_model(body.model)
    prepared = await exchange.prepare(prompt)
    await exchange.reply(InputTokens(len(prepared.tokens), warnings=exchange.reader.warnings))
