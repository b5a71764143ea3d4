"""How much a JSON schema slows decoding: tokens a second with one, divided by those without.

Both kinds of answer run to the same length, in turns. The schema is a list that cannot end sooner.
"""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
from verdicts import Target

from foveal.errors import BenchError

_TOKENS, _ROUNDS = 128, 5
_FIELDS = {
    "name": {"type": "string", "maxLength": 30},
    "colour": {"enum": ["red", "green", "blue"]},
    "height": {"type": "integer", "minimum": 0, "maximum": 999},
    "story": {"type": "string"},
}
_ITEM = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": _ITEM, "minItems": _TOKENS}}}


def measure_schema(url: str) -> list[Target]:
    targets: list[Target] = []
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        _rate(http, 1, 0, _SCHEMA)  # the engine indexes the tokenizer for its first grammar
        for streams in (1, 16):
            for way, temperature in (("greedy", 0), ("sampled", 1)):
                rates = [
                    [_rate(http, streams, temperature, fields) for fields in ({}, _SCHEMA)]
                    for _ in range(_ROUNDS)
                ]
                free, held = map(median, zip(*rates, strict=True))
                print(f"{streams} {way}: {free:.1f} tokens/s, and {held:.1f} with a schema")
                loss = 1 - median(held / free for free, held in rates)
                targets.append((f"decoding lost to a schema, {streams} {way}", loss, "under", 0.15))
    return targets


def _rate(http: httpx.Client, streams: int, temperature: float, fields: Mapping[str, object]) -> float:
    def ask(number: int) -> None:
        messages = [
            {"role": "user", "content": f"List {number + 20} lighthouses as JSON, with their stories."}
        ]
        body = {"messages": messages, "max_tokens": _TOKENS, "ignore_eos": True, "temperature": temperature}
        reply = http.post("/v1/chat/completions", json={**body, **fields})
        if reply.is_error or reply.json()["usage"]["completion_tokens"] != _TOKENS:
            raise BenchError(f"the answer is not {_TOKENS} tokens: {reply.text[:500]}")

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(ask, range(streams)))
    return streams * _TOKENS / (time.perf_counter() - began)
