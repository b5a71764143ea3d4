"""Turn what a caller wrote into token ids, with each item's tokens in place of its placeholder."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.inputs.markup import Markup
from foveal.inputs.pairs import QUERY
from foveal.inputs.prompt import ItemRange, PreparedPrompt, Prompt, Range, Raw
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Modality, Plan
from foveal.media.units import Item
from foveal.models.checkpoint import Checkpoint
from foveal.models.families.base import Family
from foveal.models.families.two_towers import TwoTowers
from foveal_shared.messages import Span

_SURROGATE = re.compile("[\ud800-\udfff]")


class TooLong(Exception):
    """The prompt's text has more tokens than were allowed. The rest of it was not tokenized."""


def without_surrogates(text: str) -> str:
    """Replace each half of a character, as a Python caller may have cut one, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def lay_out(
    prompt: Prompt, items: Sequence[Item], checkpoint: Checkpoint, most_tokens: int
) -> PreparedPrompt:
    """Render and tokenize a prompt. Each of its `items` takes the next placeholder of its modality."""
    family, tokenizer, tokens, text = checkpoint.family, checkpoint.tokenizer, prompt.ids, None
    if isinstance(family, TwoTowers):
        return _text_or_image(prompt, items, family, tokenizer)
    if family and family.has_cross_attention:  # its item has no placeholder, and its prompt is complete
        family, prompt = None, replace(prompt, add_special_tokens=False)
    if tokens is None:
        marked = text = without_surrogates(_render(prompt, checkpoint))
        if tokenizer.surely_exceeds(text, most_tokens):
            raise TooLong
        if family and prompt.content.media is not None:
            marked, items = _mark_items(family.strip_markers(text), items, family, tokenizer, prompt.param)
        encode = partial(tokenizer.encode, add_special_tokens=_adds_special_tokens(prompt, text, checkpoint))
        tokens = encode(marked)
        unexpanded: Callable[[], list[int]] = tokens.copy if marked == text else cache(partial(encode, text))
    elif family and (others := [i for i in items if i.part.modality != next(iter(family.planners))]):
        raise bad_request(others[0].part.param, "needs a text prompt with its placeholder, not token ids")
    else:
        unexpanded = tokens.copy
    spans: tuple[Span, ...] = ()
    item_ranges: tuple[ItemRange, ...] = ()
    if family:
        _check_count(next(iter(family.planners)), tokens.count(family.item_token), len(items), prompt.param)
        # In a text prompt, the plain text around an item has been tokenized with the rest.
        tokens, spans, item_ranges = _expand(tokens, items, family.item_token, None if text else tokenizer)
    markup = checkpoint.markup(prompt, text or "")
    return PreparedPrompt(
        tokens, unexpanded, spans, tuple(items), item_ranges, prompt.tenant, prompt.param, text, markup
    )


def _text_or_image(
    prompt: Prompt, items: Sequence[Item], family: TwoTowers, tokenizer: Tokenizer
) -> PreparedPrompt:
    if isinstance(prompt.content, Raw):
        given = prompt.content.content
    else:
        parts = (part for message in prompt.content.messages for part in message.parts)
        given = tokenizer.escape("\n".join(part for part in parts if isinstance(part, str) and part))
    if len(items) > 1 and prompt.pages_param:
        problem = f"has {len(items)} pages, but a vector is of one; choose it with {prompt.pages_param}"
        raise RequestError(f"{prompt.param} {problem}", prompt.pages_param)
    if len(items) + bool(given) > 1:
        raise bad_request(
            prompt.param, "must be one text or one image, since this model has a tower for each"
        )
    text = without_surrogates(given) if isinstance(given, str) else None
    spans: tuple[Span, ...] = ()
    if items:
        tokens = unpadded = list(items[0].plan.tokens)
        spans = items[0].plan.spans
    else:
        unpadded = prompt.ids or tokenizer.encode(text or "", prompt.add_special_tokens is not False)
        tokens = family.as_trained(unpadded)
    ranges = tuple(_item_range(item.plan, 0) for item in items)
    return PreparedPrompt(
        tokens, unpadded.copy, spans, tuple(items), ranges, prompt.tenant, prompt.param, text, Markup()
    )


def _adds_special_tokens(prompt: Prompt, text: str, checkpoint: Checkpoint) -> bool:
    """By default, do as transformers: only a processor adds them, and not if the template has."""
    if prompt.add_special_tokens is not None:
        return prompt.add_special_tokens
    has_begun = checkpoint.bos_text and text.startswith(checkpoint.bos_text)
    return bool(checkpoint.family and checkpoint.family.adds_special_tokens and not has_begun)


def _render(prompt: Prompt, checkpoint: Checkpoint) -> str:
    if isinstance(prompt.content, Raw):
        return str(prompt.content.content)
    if checkpoint.pair_template and any(message.role == QUERY for message in prompt.content.messages):
        return checkpoint.pair_template.render(prompt.content, checkpoint.tokenizer.escape, prompt.param)
    has_video = any(part.modality == "video" for part in prompt.media)
    template = checkpoint.video_template if has_video else checkpoint.template
    if template is None:
        problem = "this model has no chat template; use /v1/completions, or serve it with --chat-template"
        raise RequestError(f"{prompt.param}: {problem}", prompt.param)
    return template.render(prompt.content, checkpoint.tokenizer.escape)


def _mark_items(
    text: str, items: Sequence[Item], family: Family, tokenizer: Tokenizer, param: str
) -> tuple[str, list[Item]]:
    """Replace every placeholder with the item token. Returns the text, and the items in its order."""
    queues = {}
    placed: list[list[Item]] = []  # what takes each placeholder
    for item in items:
        placed.append([*placed.pop(), item] if item.part.is_soundtrack else [item])
    for modality in family.planners:
        placeholder = family.placeholders[modality]
        queues[placeholder] = deque(group for group in placed if group[0].part.modality == modality)
        _check_count(modality, text.count(placeholder), len(queues[placeholder]), param)
    if not items:
        return text, []
    ordered: list[Item] = []

    def mark(found: re.Match[str]) -> str:
        ordered.extend(group := queues[found[0]].popleft())
        return "".join(one.plan.before + tokenizer.piece(family.item_token) + one.plan.after for one in group)

    return re.sub("|".join(map(re.escape, queues)), mark, text), ordered


def _check_count(modality: Modality, placeholders: int, items: int, param: str) -> None:
    if placeholders != items:
        raise bad_request(param, f"has {placeholders} {modality} placeholders, but {items} {modality}s")


def _expand(
    tokens: list[int], items: Sequence[Item], item_token: int, tokenizer: Tokenizer | None
) -> tuple[list[int], tuple[Span, ...], tuple[ItemRange, ...]]:
    """Replace each item token with its plan's tokens. With a `tokenizer`, add the text around them too."""
    expanded: list[int] = []
    spans: list[Span] = []
    item_ranges = []
    position = units = 0
    for item in items:
        found = tokens.index(item_token, position)
        expanded += tokens[position:found] + (tokenizer.encode(item.plan.before) if tokenizer else [])
        spans += (replace(s, start=len(expanded) + s.start, unit=units + s.unit) for s in item.plan.spans)
        item_ranges.append(_item_range(item.plan, len(expanded)))
        expanded += [*item.plan.tokens, *(tokenizer.encode(item.plan.after) if tokenizer else ())]
        position, units = found + 1, units + len(item.plan.unit_rows)
    return expanded + tokens[position:], tuple(spans), tuple(item_ranges)


def _item_range(plan: Plan, start: int) -> ItemRange:
    runs: list[Range] = []
    for span in plan.spans:
        joins = runs and sum(runs[-1]) == start + span.start
        first = runs.pop().start if joins else start + span.start
        runs.append(Range(first, start + span.end - first))
    whole = Range(start, len(plan.tokens))
    return ItemRange(whole, None if runs == [whole] else tuple(runs))
