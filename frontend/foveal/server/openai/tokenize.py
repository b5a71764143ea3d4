"""`POST /tokenize` and `POST /detokenize`. Neither needs the engine."""

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt, Raw
from foveal.server.exchange import Exchange
from foveal.server.openai.chat import ChatRequest
from foveal.server.openai.completions import CompletionRequest
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Fields, has_field, names_of
from foveal.server.writing import Reply


class ChatCount(ChatFields, frozen=True, kw_only=True):
    ignored = names_of(ChatRequest)  # so that the body of a chat request can be counted unchanged

    model: str | None = None
    return_token_strs: bool = False


class TextCount(Fields, frozen=True, kw_only=True):
    ignored = names_of(CompletionRequest)

    prompt: str
    model: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Tokens(Fields, frozen=True, kw_only=True):
    tokens: list[int]
    model: str | None = None


class Count(Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Reply):
    prompt: str


async def tokenize(exchange: Exchange) -> None:
    reader, pipeline, given = exchange.reader, exchange.pipeline, exchange.body
    body: ChatCount | TextCount
    if has_field(given, "prompt"):
        if has_field(given, "messages"):
            raise bad_request("prompt", "cannot be given together with messages")
        body = reader.read(TextCount, given)
        prompt = Prompt(Raw(body.prompt), "prompt", body.add_special_tokens)
    else:
        body = reader.read(ChatCount, given)
        prompt = await exchange.run(read_chat, reader, pipeline.options, body)
    exchange.choose_model(body.model)
    tokens = (await exchange.prepare(prompt)).tokens
    pieces = list(map(pipeline.checkpoint.tokenizer.piece, tokens)) if body.return_token_strs else None
    context = pipeline.backend.max_model_len
    await exchange.reply(Count(len(tokens), context, tokens, pieces, warnings=reader.warnings))


async def detokenize(exchange: Exchange) -> None:
    reader, pipeline = exchange.reader, exchange.pipeline
    body = reader.read(Tokens, exchange.body)
    exchange.choose_model(body.model)
    pipeline.check_ids(body.tokens, "tokens")
    text = await pipeline.threads.run(
        pipeline.checkpoint.tokenizer.decode_long, body.tokens, cost=len(body.tokens)
    )
    await exchange.reply(Text(text, warnings=reader.warnings))
