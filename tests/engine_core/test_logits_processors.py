"""Whisper's rules against transformers' logits processors, and grammars over each kind of tokenizer."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from foveal.inputs.grammars.rules import of_choice
from foveal.inputs.tokenizer import Tokenizer
from foveal_engine.structured.grammar import Grammars
from foveal_engine.structured.speech import SpeechProcessor
from foveal_shared.constraints import Speech
from foveal_shared.messages import Vocabulary
from tests.support.checkpoints import sentencepiece_style, tiny_tokenizer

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
    processor = SpeechProcessor(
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
            processor.restrict(scores, tokens, len(PROMPT))
            assert torch.equal(scores, expected)
            tokens.append(int(scores.argmax()))
            pairs += min(tokens[-2:]) >= FIRST
    assert pairs > 50


@pytest.mark.parametrize("backend", [lambda: tiny_tokenizer().backend_tokenizer, sentencepiece_style])
@pytest.mark.parametrize("padding", [5, -1])
@pytest.mark.parametrize("text", ["a b", " a", "<image>é<end_of_utterance>", "a<think>b"])
def test_a_grammar_gives_its_very_bytes_and_no_special_token_but_the_end(backend, padding, text):
    (backend := backend()).add_tokens(["<think>", "<past the model's last>"])
    tokenizer, end = Tokenizer(backend), backend.token_to_id("<end_of_utterance>")
    grammars, tokens = Grammars(size := backend.get_vocab_size() + padding), []
    grammars.vocabulary = Vocabulary(tokenizer.as_json(), (end,))
    processor = grammars.processor(of_choice([text], "").lark, b"")
    while end not in tokens:
        processor.restrict(scores := torch.arange(float(size)), tokens, 0)
        assert processor.error is None
        tokens.append(int(scores.argmax()))
    assert tokenizer.special_tokens.isdisjoint(tokens[:-1])
    assert b"".join(map(tokenizer.token_bytes, tokens[:-1])) == text.encode()
