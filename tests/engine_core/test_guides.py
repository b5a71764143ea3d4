"""Whisper's rules, against transformers' logits processors."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from foveal_engine.guides.speech import SpeechGuide
from foveal_shared.constraints import Speech

END, FIRST, SIZE = 6, 10, 40
PROMPT = [7, 8]


@pytest.mark.parametrize("latest_start", [None, 3])
def test_timestamps_are_ruled_as_in_transformers(latest_start):
    config = SimpleNamespace(
        no_timestamps_token_id=FIRST - 1, eos_token_id=END, max_initial_timestamp_index=latest_start
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensLogitsProcessor([1, 7, 8]),
            transformers.SuppressTokensAtBeginLogitsProcessor([2, END], len(PROMPT)),
            transformers.WhisperTimeStampLogitsProcessor(config, len(PROMPT)),
        ]
    )
    guide = SpeechGuide(
        Speech(
            never=(1, 7, 8), never_first=(2, END), end=END, first_timestamp=FIRST, latest_start=latest_start
        )
    )
    generator, pairs = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        tokens = list(PROMPT)
        while tokens[-1] != END and len(tokens) < 20:
            scores = 2 * torch.randn(SIZE, generator=generator) - torch.arange(SIZE) / 8
            expected = processors(torch.tensor([tokens]), scores[None].clone())[0]
            guide.restrict(scores, tokens, len(PROMPT))
            assert torch.equal(scores, expected)
            tokens.append(int(scores.argmax()))
            pairs += min(tokens[-2:]) >= FIRST
    assert pairs > 50
