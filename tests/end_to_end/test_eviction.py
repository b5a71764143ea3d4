"""A cache never changes an answer, however small it is."""

import asyncio
import random

import pytest

from tests.support.checkpoints import DECODER, ROWS
from tests.support.pictures import noise, turn, user
from tests.support.servers import details, serving, tokens_of

UNIT_MB = ROWS * DECODER["hidden_size"] * 4 / 2**20
BLOCK_MB = 16 * 2 * 2 * 2 * 8 * 4 / 2**20  # tokens, layers, keys and values, heads, head size, bytes


@pytest.fixture(scope="module")
def cases(oracle):
    """200 requests over 60 conversations that share pictures, tiles and prefixes."""
    rng = random.Random(0)
    pictures = [noise(seed, *size) for seed, size in enumerate([(96, 32), (96, 64), (32, 96), (50, 20)] * 2)]
    pictures.append(pictures[0].copy())
    pictures[-1].paste("red", (90, 26, 96, 32))
    words = ["describe this image ", "the quick brown fox " * 6, "why? "]

    def conversation():
        messages = [user(*rng.choices(pictures + words * 2, k=rng.randint(1, 3)))]
        return messages + [turn("assistant", "a dog"), user(rng.choice(pictures + words))] * rng.randint(0, 1)

    distinct = [(conversation(), rng.choice([1, 8, 40])) for _ in range(60)]
    return rng.choices([(*case, oracle.chat(*case).tokens) for case in distinct], k=200)


@pytest.mark.parametrize("cached_units", [5, 0])
async def test_200_mixed_requests_get_transformers_answers_while_the_caches_thrash(
    tiny_vision, cases, cached_units
):
    sizes = {"kv_cache_mb": 36 * BLOCK_MB, "encoder_cache_mb": cached_units * UNIT_MB}
    async with serving(tiny_vision, max_num_batched_tokens=48, **sizes) as server:
        clients = asyncio.Semaphore(16)

        async def ask(messages, max_tokens):
            async with clients:
                return await server.chat(messages, max_tokens)

        replies = await asyncio.gather(*(ask(messages, max_tokens) for messages, max_tokens, _ in cases))
        stats = await server.audit()
    assert [tokens_of(reply) for reply in replies] == [tokens for _, _, tokens in cases]
    assert stats.encoder_cache_bytes <= cached_units * UNIT_MB * 2**20
    assert min(stats.evicted_blocks, stats.evicted_units, stats.asked_units) > 200
    assert stats.preemptions > 0
    assert any(details(reply).cached_tokens for reply in replies)
