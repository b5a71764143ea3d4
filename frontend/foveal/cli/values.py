"""Flag values that need parsing: numbers within a range, keys, and JSON."""

import argparse
import json
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def within(kind: type[Number], low: int, high: int = 2**31) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= kind(text) <= high:
                return kind(text)
        except ValueError:
            pass
        noun = "an integer" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {low} to {high}")

    return parse


def api_key(text: str) -> str:
    """An empty one is most often a shell variable that was never set."""
    if not text.strip():
        raise argparse.ArgumentTypeError("a key cannot be empty")
    return text.strip()


def json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value
