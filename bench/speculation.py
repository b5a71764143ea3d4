"""What speculative decoding gains and costs: two servers, with and without it, are asked in turns.

A rate leaves out the wait for the first token. Both servers must give the same text.
`python bench/speculation.py PAGE...` measures only the reading of these pictures.
"""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from statistics import median
from typing import Any

import httpx
from PIL import Image, ImageDraw, ImageFont
from serving import foveal_serve, split_model
from verdicts import Target, judge

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.errors import BenchError
from foveal.tools.bench.pictures import image_part, new_photo
from foveal.tools.events import EventSplitter

Body = dict[str, Any]

_EDITOR, READER = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-docling-258M"
_LARGER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_ROUNDS = 7
_REPORT = (
    "The harbour opens at seven, when the first ferry leaves for the northern islands. Fishing boats unload "
    "at the eastern quay, where buyers from the town inspect the catch and agree on a price. Larger ships "
    "wait outside the breakwater until the tide has risen, and a pilot then brings them to their berths. "
    "Visitors may walk along the western wall in daylight, but must keep away from the cranes. In winter "
    "the timetable changes, and the office by the gate posts the new hours a week ahead."
)
_TIDES = [("Port", "High water", "Height"), ("Northgate", "06:12", "4.1 m"), ("Eastquay", "06:47", "3.8 m")]
_TIDES += [("Saltby", "07:05", "3.6 m"), ("Westwall", "07:31", "4.4 m"), ("Gullrock", "08:02", "2.9 m")]


def measure_speculation(flags: Sequence[str]) -> list[Target]:
    """Measure on fixed models. A model at the start of `flags` is ignored."""
    _, flags = split_model(flags)
    with with_and_without(_EDITOR, flags) as servers:
        copy = chat_body(f"Repeat this text exactly:\n\n{_REPORT}", 100, temperature=0)
        copy["messages"].append({"role": "assistant", "content": "The harbour"})
        copy |= {"continue_final_message": True, "add_generation_prompt": False}
        _, answer = ask(servers[1], copy)
        words = answer.split(" ")
        original = " ".join("quiet" if place % 25 == 24 else word for place, word in enumerate(words))
        edit = _gain("an edit", servers, [copy | {"prediction": {"type": "content", "content": original}}])
        stories = [
            chat_body(f"Tell a story about lighthouse number {n}.", 64, temperature=1, seed=n)
            for n in range(16)
        ]
        alone, together = _gain("a story", servers, stories[:1]), _gain("16 stories", servers, stories)
    (reading,) = _reading_gains({"a page": _page()}, flags, _ROUNDS)
    with with_and_without(_LARGER, flags, json.dumps({"model": DEFAULT_MODEL})) as servers:
        parts = [image_part(new_photo()), {"type": "text", "text": "Describe this image in detail."}]
        one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
        drafted = _gain("a draft model", servers, [chat_body(parts, 96, temperature=0, **one_tile)])
    return [
        ("decoding lost to a draft model", 1 - drafted, "under", 0.03),
        ("speed of an edit with its prediction", edit, "at least", 3),
        ("speed of a page with drafts from its answer", reading, "at least", 1.25),
        ("decoding lost to speculation, 1 story", 1 - alone, "under", 0.03),
        ("decoding lost to speculation, 16 stories", 1 - together, "under", 0.03),
    ]


def _reading_gains(pages: Mapping[str, Image.Image], flags: Sequence[str], rounds: int) -> list[float]:
    def chat(page: Image.Image) -> Body:
        parts = [image_part(page, "png"), {"type": "text", "text": "Convert this page to docling."}]
        return chat_body(parts, 400, temperature=0, ignore_eos=False)

    with with_and_without(READER, flags) as servers:
        return [_gain(name, servers, [chat(page)], rounds) for name, page in pages.items()]


@contextmanager
def with_and_without(model: str, flags: Sequence[str], config: str = "{}") -> Iterator[tuple[str, str]]:
    with (
        foveal_serve(model, *flags, "--speculative-config", config) as on,
        foveal_serve(model, *flags) as off,
    ):
        yield on.url, off.url


def chat_body(content: object, tokens: int, **fields: object) -> Body:
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "ignore_eos": True,
    } | fields


def _gain(name: str, servers: Sequence[str], bodies: Sequence[Body], count: int = _ROUNDS) -> float:
    def rate(url: str) -> tuple[float, tuple[str, ...]]:
        with ThreadPoolExecutor(len(bodies)) as pool:
            rates, texts = zip(*pool.map(lambda body: ask(url, body), bodies), strict=True)
        return sum(rates), texts

    rounds = [[rate(url) for url in servers] for _ in range(1 + count)][1:]
    if any(on[1] != off[1] for on, off in rounds):
        raise BenchError(f"the text of {name} differs with speculation")
    with_it, without = (median(pair[side][0] for pair in rounds) for side in (0, 1))
    print(f"{name}: {with_it:.1f} tokens/s with speculation, and {without:.1f} without")
    return median(on[0] / off[0] for on, off in rounds)


def ask(url: str, body: Body) -> tuple[float, str]:
    """Stream an answer. Returns its tokens a second after the first, and its text."""
    times, text = [], ""
    with httpx.stream(
        "POST", f"{url}/v1/chat/completions", json=body | {"stream": True}, timeout=600, trust_env=False
    ) as reply:
        if reply.is_error:
            raise BenchError(f"the server answers {reply.status_code}: {reply.read()[:500]!r}")
        for data in chain.from_iterable(map(EventSplitter().feed, reply.iter_bytes())):
            if data != b"[DONE]" and "keep_alive" not in (event := json.loads(data)):
                times.append(time.perf_counter())
                text += event["choices"][0]["delta"]["content"]
    return (len(times) - 1) / (times[-1] - times[0]), text


def _page() -> Image.Image:
    """A heading, a paragraph and a table."""
    page, font = Image.new("RGB", (1024, 1024), "white"), ImageFont.load_default(22)
    draw, words = ImageDraw.Draw(page), _REPORT.split()
    draw.text((80, 60), "Notice to mariners", "black", ImageFont.load_default(40))
    lines = (" ".join(words[first : first + 13]) for first in range(0, len(words), 13))
    draw.multiline_text((80, 150), "\n".join(lines), "black", font, spacing=10)
    for row, cells in enumerate(_TIDES):
        for column, cell in enumerate(cells):
            left, top = 80 + 260 * column, 480 + 50 * row
            draw.rectangle((left, top, left + 260, top + 50), outline="black")
            draw.text((left + 12, top + 12), cell, "black", font)
    return page


if __name__ == "__main__":
    gains = _reading_gains({name: Image.open(name).convert("RGB") for name in sys.argv[1:]}, (), rounds=3)
    judge(
        (f"speed of {name}", gain, "at least", 1.25) for name, gain in zip(sys.argv[1:], gains, strict=True)
    )
