"""The path through Whisper's cross-attention is the one that transformers finds."""

import numpy as np
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from foveal.pipeline.speech.words import split_words
from foveal_engine.worker.alignment import first_rows


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 3), (12, 80), (40, 40)], ids=str)
def test_each_token_begins_where_the_cheapest_path_enters_it(shape):
    for seed in range(10):
        costs = np.random.default_rng(seed).normal(size=shape)
        tokens, rows = _dynamic_time_warping(costs)
        assert first_rows(costs) == rows[np.diff(tokens, prepend=-1) > 0].tolist()


def words_of(pieces, language):
    return list(split_words(range(len(pieces)), pieces.__getitem__, language))


def test_a_word_keeps_its_punctuation_and_its_whole_characters():
    spaced = [b' "', b"Har", b"bour", b",", b" -", b" caf\xc3", b"\xa9"]
    assert words_of(spaced, "en") == [('"Harbour,', range(4)), ("- café", range(4, 7))]
    unspaced = ["你好".encode(), b"\xe4\xb8", b"\x96", "。".encode()]
    assert words_of(unspaced, "zh") == [("你好", range(1)), ("世。", range(1, 4))]
