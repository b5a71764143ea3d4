"""A running request as its caller sees it: an output for each token, and the usage so far."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from foveal.backends.base import Choice, TokenStream
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.meter import Meter
from foveal.outputs.parser import Delta, OutputParser
from foveal.outputs.repetition import LoopDetector
from foveal.outputs.text import AnswerStops, Detokenizer, hidden_tokens
from foveal_shared.messages import NO_TOKEN, FinishReason, Handover, Logprobs, Token


class TokenOutput(Struct, frozen=True):
    """One token of one choice. `text` lags behind while a character or a stop string may be unfinished."""

    index: int
    token: int  # or `NO_TOKEN`
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | None  # the stop string that ended the choice
    deltas: list[Delta]  # `text` without its markup; they lag further while a tag may be unfinished
    calls: int  # how many tool calls the choice has made so far
    prompt_logprobs: list[Logprobs] | None  # with a choice's first output, from the prompt's second token on
    aligned_rows: list[int] | None = None
    vector: bytes | None = None


class PromptTokensDetails(Struct, frozen=True):
    cached_tokens: int
    multimodal_tokens: dict[str, int]
    encoded_tokens: int | None  # None where a remote worker may have encoded some


class CompletionTokensDetails(Struct, frozen=True):
    """The drafts that came from the request's prediction."""

    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class _ChoiceState:
    def __init__(self, choice: Choice, tokenizer: Tokenizer) -> None:
        self.choice = choice
        self.handover: Handover | None = None
        self.generated = self.reasoned = self.cached = self.accepted = self.rejected = 0
        self.encoded: int | None = 0
        prompt, params = choice.prompt, choice.sampling
        hidden = hidden_tokens(tokenizer, params.skip_special_tokens, prompt.markup)
        self._text = Detokenizer(tokenizer, prompt.tokens, hidden)
        self._parser = OutputParser(prompt.markup)
        self._stops = AnswerStops(params.stop, params.include_stop_str_in_output, prompt.markup)
        rule = params.repetition_detection
        self._loops = LoopDetector(rule) if rule and rule.max_pattern_size else None

    def take(self, index: int, event: Token) -> TokenOutput:
        self.cached, self.encoded = event.cached_tokens, event.encoded_tokens
        self.handover = event.handover or self.handover
        is_token, scores = event.token != NO_TOKEN, None if self.generated else event.prompt_logprobs
        self.generated += is_token
        if event.drafts and event.drafts.are_predicted:
            self.accepted += event.drafts.accepted
            self.rejected += event.drafts.rejected
        is_end = event.finish_reason == "stop" and not self.choice.sampling.include_stop_str_in_output
        hidden = is_end or not is_token
        reason, min_tokens = event.finish_reason, self.choice.sampling.min_tokens
        if self._loops and not reason and self._loops.push(event.token) and self.generated >= min_tokens:
            reason = "repetition"
        text = self._stops.push(
            "" if hidden else self._text.push(event.token),
            last=reason is not None,
            may_stop=self.generated > min_tokens,
        )
        is_cut_off = reason in ("length", "repetition") or bool(self._stops.found)
        reason = "stop" if self._stops.found else reason
        parser, was_reasoning = self._parser, self._parser.is_reasoning
        deltas = parser.push(text, reason is not None, cut_off=is_cut_off)
        self.reasoned += is_token and (was_reasoning or parser.is_reasoning)
        return TokenOutput(
            index,
            event.token,
            text,
            event.logprobs,
            reason,
            self._stops.found,
            deltas,
            parser.calls,
            scores,
            event.aligned_rows,
            event.vector,
        )


class Generation:
    def __init__(
        self, choices: Sequence[Choice], stream: TokenStream, tokenizer: Tokenizer, meter: Meter
    ) -> None:
        self.choices = choices
        self._stream, self._meter = stream, meter
        self._states = [_ChoiceState(choice, tokenizer) for choice in choices]

    async def __aiter__(self) -> AsyncIterator[TokenOutput]:
        async for index, event in self._stream.tokens():
            output = self._states[index].take(index, event)
            if output.finish_reason != event.finish_reason:
                self._stream.abort(index)
            yield output
            self._meter.note(index, self.choices[index], event)  # once the token is on its way

    @property
    def reasoning_tokens(self) -> int:
        return sum(state.reasoned for state in self._states)

    @property
    def transfer_params(self) -> dict[str, Any]:
        """The reply's fields for a split request. They report what the store has, for information."""
        fields: dict[str, Any] = {}
        for state in self._states:
            if not (handover := state.handover):
                continue
            if handover.kv_transfer_params is not None:
                fields["kv_transfer_params"] = handover.kv_transfer_params
            if handover.tokens is not None:
                flags = {"do_remote_prefill": True, "do_remote_decode": False, "remote_num_tokens": 0}
                fields.setdefault("kv_transfer_params", flags)["remote_num_tokens"] += handover.tokens
            if handover.units is not None:
                stored, items = iter(handover.units), fields.setdefault("ec_transfer_params", {})
                for item in state.choice.prompt.items:
                    rows = item.plan.unit_rows
                    if False not in list(islice(stored, len(rows))):
                        items[item.key.hex()] = {"modality": item.part.modality, "tokens": sum(rows)}
        return fields

    @property
    def usage(self) -> Usage:
        """The token counts so far. A prompt counts once, by its first choice, which prefills it."""
        firsts = [state for state in self._states if state.choice.number == 0]
        media: Counter[str] = Counter()
        for first in firsts:
            for item in first.choice.prompt.items:
                media[item.part.modality] += sum(item.plan.unit_rows)
        prompt = sum(len(first.choice.prompt.tokens) for first in firsts)
        completion = sum(state.generated for state in self._states)
        encoded = [state.encoded for state in self._states]
        details = PromptTokensDetails(
            cached_tokens=sum(first.cached for first in firsts),
            multimodal_tokens=dict(media),
            encoded_tokens=None if None in encoded else sum(filter(None, encoded)),
        )
        accepted, rejected = sum(s.accepted for s in self._states), sum(s.rejected for s in self._states)
        drafts = CompletionTokensDetails(accepted, rejected)
        return Usage(prompt, completion, prompt + completion, details, drafts)
