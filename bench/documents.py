"""`python bench/documents.py PDF...`: what a document costs, and what drafts from its text layer gain.

Ten pages are taken at even intervals from the files in turn. The same pages, repeated, make a long document.
"""

import base64
import io
import re
import secrets
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import httpx
import pypdfium2
from serving import foveal_serve
from speculation import READER, ask, chat_body, with_and_without
from verdicts import Target, judge

from foveal.errors import BenchError

_PAGES, _LONG_PAGES, _ROUNDS = 10, 1000, 5
_MOST_TOKENS = 2000
_TEN_FIT = {"size": {"longest_edge": 1024}}  # five tiles a page, in a context of 8,192 tokens


def measure_drafts(pages: pypdfium2.PdfDocument) -> list[Target]:
    """Both servers must give the same text. A rate leaves out the wait for the first token."""
    question = [_part(pages), {"type": "text", "text": "Convert this page to docling."}]
    seconds, tokens, steps = [0.0, 0.0], 0, 0
    with with_and_without(READER, ()) as servers:
        for number in range(1, len(pages) + 1):
            body = chat_body(question, _MOST_TOKENS, temperature=0, ignore_eos=False)
            body |= {"mm_processor_kwargs": {"pages": number}}
            start = _counts(servers[0])
            (on, text), (off, plain) = (ask(url, body) for url in servers)
            if text != plain:
                raise BenchError(f"the text of page {number} differs with drafts")
            generated, accepted = (now - then for now, then in zip(_counts(servers[0]), start, strict=True))
            tokens, seconds = tokens + generated, [seconds[0] + generated / on, seconds[1] + generated / off]
            steps += generated - accepted
            rates = f"{on:.1f} tokens/s with drafts and {off:.1f} without"
            print(
                f"page {number}: {generated} tokens, {generated / (generated - accepted):.2f} a step, {rates}"
            )
    return [
        ("tokens a step, with the text layer's drafts", tokens / steps, "at least", 2),
        ("decoding rate of pages, over that without drafts", seconds[1] / seconds[0], "at least", 1.6),
    ]


def measure_costs(pages: pypdfium2.PdfDocument) -> list[Target]:
    long, one = pypdfium2.PdfDocument.new(), pypdfium2.PdfDocument.new()
    long.import_pages(pages, [number % len(pages) for number in range(_LONG_PAGES)])
    one.import_pages(pages, [6])
    ten, thousand, seventh = map(_part, (pages, long, one))
    with foveal_serve(READER, "--speculative-config", "{}") as server:
        first, second = (
            _seconds(server.url, ten, text, "shared", _TEN_FIT) for text in ("A title?", "A summary?")
        )
        counting = median(_seconds(server.url, thousand, "", None, {}, "/tokenize") for _ in range(_ROUNDS))
        sides = (thousand, _TEN_FIT | {"pages": "7"}), (seventh, _TEN_FIT)
        pairs = [
            [_seconds(server.url, part, "", None, options) for part, options in sides] for _ in range(_ROUNDS)
        ]
    print(f"ten pages: the first token after {first:.1f} s, and for a second question after {second:.3f} s")
    chosen, alone = map(median, zip(*pairs, strict=True))
    print(f"one page: {chosen:.2f} s from the long file, and {alone:.2f} s alone")
    return [
        ("a second question about ten pages, over the first", second / first, "under", 0.01),
        ("seconds to count 1,000 new pages", counting, "under", 1),
        ("page 7 of 1,000, over that page alone", median(a / b for a, b in pairs), "at most", 1.05),
    ]


def _spread(paths: Sequence[str]) -> pypdfium2.PdfDocument:
    pages, files = pypdfium2.PdfDocument.new(), [pypdfium2.PdfDocument(path) for path in paths]
    for number in range(_PAGES):
        file = files[number % len(files)]
        pages.import_pages(file, [len(file) * (number + 1) // (_PAGES + 1)])
    return pages


def _part(document: pypdfium2.PdfDocument) -> dict[str, Any]:
    document.save(file := io.BytesIO())
    return {"type": "file", "file": {"file_data": base64.b64encode(file.getvalue()).decode()}}


def _seconds(
    url: str, part: object, text: str, salt: str | None, options: object, route: str = "/v1/chat/completions"
) -> float:
    """Time a request for one token. Without a salt it takes a new one, so that nothing is cached."""
    body = chat_body([part, {"type": "text", "text": text}], 1, mm_processor_kwargs=options)
    with httpx.Client(timeout=None, trust_env=False) as http:
        request = http.build_request(
            "POST", url + route, json=body | {"cache_salt": salt or secrets.token_hex()}
        )
        began = time.perf_counter()
        if (reply := http.send(request)).is_error:
            raise BenchError(f"the server answers {reply.status_code}: {reply.text[:500]}")
    return time.perf_counter() - began


def _counts(url: str) -> list[int]:
    """The tokens generated so far, and how many of them were drafts."""
    values = dict(
        re.findall(r"(?m)^foveal_(\w+)_total (\S+)$", httpx.get(f"{url}/metrics", trust_env=False).text)
    )
    return [int(float(values[name])) for name in ("generation_tokens", "spec_decode_num_accepted_tokens")]


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    spread = _spread(sys.argv[1:])
    judge([*measure_costs(spread), *measure_drafts(spread)])
