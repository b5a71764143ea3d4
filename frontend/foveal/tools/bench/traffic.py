"""The interface to a load test's requests, and the default ones: questions about pictures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np

from foveal.tools.bench.originals import Original

Json = dict[str, Any]

WARM_UP_TRIES = 3  # one request that a server refuses does not show that it is down

_QUESTIONS = (
    "Describe this image.",
    "What is in the foreground?",
    "Which colours stand out, and where?",
    "Write a caption for this picture.",
    "List the objects that you see.",
    "Where could this have been made?",
)


@dataclass(frozen=True)
class Request:
    fields: Json
    repeated: bool | None  # whether all its media were sent before; None if it has none

    def body(self, model: str, overrides: Mapping[str, object]) -> bytes:
        """Encode the body. An override of None removes the field, for a server that rejects it."""
        usual = {"stream_options": {"include_usage": True}}
        fields = {**self.fields, **usual, **overrides, "model": model, "stream": True}
        dropped = {name for name, value in overrides.items() if value is None}
        return msgspec.json.encode({name: value for name, value in fields.items() if name not in dropped})


class Traffic(Protocol):
    """A source of requests. One salt always gives the same ones, and two salts share no cache entry."""

    @property
    def count(self) -> int: ...

    def warm_ups(self, salt: int) -> list[Request]:
        """Requests to try in turn, until one is answered."""

    def requests(self, salt: int) -> Iterator[Request]: ...


def picture_numbers(count: int, share: float, seed: int) -> list[int]:
    """Choose each request's picture. A `share` of them repeat an earlier one. Number 0 is the warm-up's."""
    random = np.random.default_rng([seed, 1])
    numbers, newest = [], 0
    for repeats in random.permutation(count) < round(share * count):
        newest += not repeats
        numbers.append(int(random.integers(newest + 1)) if repeats else newest)
    return numbers


@dataclass(frozen=True)
class Questions:
    """Each request is a picture, and then a question that starts with a unique number."""

    originals: Sequence[Original]
    count: int
    share: float
    seed: int
    detail: str | None = None

    def warm_ups(self, salt: int) -> list[Request]:
        return [self._request(self._picture(0, salt), 0, False)] * WARM_UP_TRIES

    def requests(self, salt: int) -> Iterator[Request]:
        pictures = {0: self._picture(0, salt)}
        for index, number in enumerate(picture_numbers(self.count, self.share, self.seed), 1):
            if not (repeated := number in pictures):
                pictures[number] = self._picture(number, salt)
            yield self._request(pictures[number], index, repeated)

    def _picture(self, number: int, salt: int) -> str:
        return self.originals[number % len(self.originals)].new_copy(np.random.default_rng([salt, number]))

    def _request(self, url: str, index: int, repeated: bool) -> Request:
        image = {"url": url} | ({"detail": self.detail} if self.detail else {})
        question = f"{index}. {_QUESTIONS[index % len(_QUESTIONS)]}"
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
        return Request({"messages": [{"role": "user", "content": parts}], "temperature": 0}, repeated)
