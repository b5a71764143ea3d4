"""What a cached text request costs beside the model's step: HTTP, the frontend, and the engine's socket.

The prompt is cached but for its last token. Its first token then takes one step over one token, as does
each later one. The overhead is the time to the first token, less the mean gap between the later ones.
"""

from statistics import median

import uvloop

from foveal.bench.client import Client, Target, Timing, connect
from foveal.errors import BenchError

_REQUESTS, _TOKENS = 60, 4
_MOST_PADDING = 64  # words, each a token; a KV block has fewer


def measure_overhead(url: str) -> float:
    """In seconds. It includes the client's own work, and a new connection."""
    return uvloop.run(_measure(url))


async def _measure(url: str) -> float:
    async with connect(Target(url)) as client:
        prompt = await _cached_prompt(client)
        return median([_beside_the_step(await client.ask(prompt, _TOKENS)) for _ in range(_REQUESTS)])


def _beside_the_step(timing: Timing) -> float:
    return timing.first_token - (timing.arrivals[-1] - timing.arrivals[0]) / (timing.tokens - 1)


async def _cached_prompt(client: Client) -> list[dict[str, object]]:
    """Only whole blocks are cached, so the text grows until one token is left over."""
    for padding in range(_MOST_PADDING):
        text = f"Write a long story about a lighthouse, and make it{' very' * padding} sad."
        prompt: list[dict[str, object]] = [{"type": "text", "text": text}]
        await client.ask(prompt)
        usage = (await client.ask(prompt)).usage
        if usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] == 1:
            return prompt
    raise BenchError("the server caches no prefix")
