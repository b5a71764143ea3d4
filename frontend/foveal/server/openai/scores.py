"""`POST /score` and `POST /v1/rerank`, in vLLM's shapes."""

import time
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from foveal.errors import bad_request
from foveal.pipeline.pooling import Input, Pooled, Pooler
from foveal.server.exchange import Exchange
from foveal.server.openai.embeddings import PoolingUsage
from foveal.server.reading.fields import Unsupported
from foveal.server.reading.parts import PromptFields
from foveal.server.reading.pooling import InputReader, Inputs, OneInput, PoolingFields, check_count, paired
from foveal.server.writing import Reply, new_id

_NAMES = [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]


class _ScoringFields(PoolingFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = PoolingFields.unsupported | {
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "rank_fields": (["text"],),
    }


class ScoreRequest(_ScoringFields, frozen=True, kw_only=True):
    queries: Inputs | None = None
    documents: Inputs | None = None
    items: Inputs | None = None
    text_1: Inputs | None = None
    text_2: Inputs | None = None
    data_1: Inputs | None = None
    data_2: Inputs | None = None


class RerankRequest(_ScoringFields, frozen=True, kw_only=True):
    query: OneInput
    documents: Inputs
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class Scores(Reply, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


class Document(Struct):
    text: str | None
    multi_modal: list[Any] | None


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Reply):
    id: str
    model: str
    results: list[Ranked]
    usage: PoolingUsage


async def score(exchange: Exchange) -> None:
    body, fields = exchange.reader.read_both(ScoreRequest, PromptFields, exchange.body)
    given = {name for pair in _NAMES for name in pair if getattr(body, name) is not None}
    if not (names := next((pair for pair in _NAMES if {*pair} == given), None)):
        raise bad_request("queries", "and documents are required, or else text_1 and text_2, and no others")
    pooled = await _scored(exchange, body, fields, *names)
    data = [Score(index, vector.item()) for index, vector in enumerate(pooled.vectors)]
    envelope = new_id("score-"), int(time.time()), exchange.model_name
    await exchange.reply(Scores(*envelope, data, PoolingUsage.of(pooled), warnings=exchange.reader.warnings))


async def rerank(exchange: Exchange) -> None:
    body, fields = exchange.reader.read_both(RerankRequest, PromptFields, exchange.body)
    pooled = await _scored(exchange, body, fields, "query", "documents")
    documents = body.documents if isinstance(body.documents, list) else [body.documents]
    results = [
        Ranked(index, vector.item(), _echoed(documents[index]) if body.return_documents else None)
        for index, vector in enumerate(pooled.vectors)
    ]
    best = sorted(results, key=lambda result: -result.relevance_score)[: body.top_n or None]
    usage, warnings = PoolingUsage.of(pooled), exchange.reader.warnings
    await exchange.reply(Ranking(new_id("rerank-"), exchange.model_name, best, usage, warnings=warnings))


async def _scored(exchange: Exchange, body: PoolingFields, fields: PromptFields, *names: str) -> Pooled:
    exchange.choose_model(body.model)
    pooler = Pooler(exchange.pipeline, body.options, exchange.adapter)

    def read() -> list[tuple[Input, Input]]:
        reader = InputReader(exchange.reader, exchange.pipeline.options, fields)
        for name in names:
            check_count(getattr(body, name), name)
        queries, documents = (reader.each(getattr(body, name), name) for name in names)
        return paired(queries, documents, names[0])

    pooled = await pooler.score(exchange.reservation, await exchange.run(read))
    exchange.reader.notes += pooled.warnings
    return pooled


def _echoed(document: str | dict[str, Any]) -> Document:
    content = document if isinstance(document, str) else document.get("content") or document.get("text")
    return Document(None, content) if isinstance(content, list) else Document(content, None)
