"""Flag values that need parsing: numbers within a range, keys, origins, and JSON."""

import argparse
import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeVar

import msgspec

from foveal_shared.config import LoraModule, SpeculativeConfig

Number = TypeVar("Number", int, float)

_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_HOST = re.compile(r"\*|([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")
_ORIGIN = re.compile(r"\*|null|[a-zA-Z][\w+.-]*://[^/*\s]+/?")


def within(kind: type[Number], low: float, high: int = 2**31) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= kind(text) <= high:
                return kind(text)
        except ValueError:
            pass
        noun = "an integer" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {low} to {high}")

    return parse


def token_count(text: str) -> int:
    """As in vLLM, `8k` is 8,000 and `8K` is 8,192."""
    if found := re.fullmatch(r"(\d{1,10}(?:\.\d+)?)([kKmM])", text):
        text = str(int(Fraction(found[1]) * _MULTIPLES[found[2]]))
    return within(int, 1)(text)


def context_length(text: str) -> int | None:
    """vLLM's `auto` and -1 ask for the longest context that fits, which is the default here."""
    return None if text in ("auto", "-1") else token_count(text)


def root_path(text: str) -> str:
    if not re.fullmatch(r"(/?[\w~@:+-][\w.~@:+-]*(/[\w~@:+-][\w.~@:+-]*)*)?/?", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a path like /models/foveal")
    return f"/{text.strip('/')}".rstrip("/")


def api_key(text: str) -> str:
    """Reject an empty key, which usually comes from a shell variable that was never set."""
    if not text.strip():
        raise argparse.ArgumentTypeError("a key cannot be empty")
    return text.strip()


def host_name(text: str) -> str:
    if not _HOST.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not '*' or a name like example.com")
    return text


class ExtendOrigins(argparse.Action):
    """Each value is an origin, or a JSON list of them as vLLM takes it."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        origins = list(getattr(namespace, self.dest) or ())
        for value in values:
            try:
                listed = json.loads(value) if value.lstrip().startswith("[") else [value]
            except ValueError as error:
                raise argparse.ArgumentError(self, f"{value!r} is not JSON: {error}") from error
            for origin in listed:
                if not (isinstance(origin, str) and _ORIGIN.fullmatch(origin)):
                    raise argparse.ArgumentError(
                        self, f"{origin!r} is not '*' or like https://example.com:8080"
                    )
                origins.append(origin.lower().rstrip("/"))  # as browsers write it
        setattr(namespace, self.dest, origins)


def json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def lora_module(text: str) -> LoraModule:
    """As vLLM, this takes `NAME=PATH`, or a JSON object with those two."""
    given = json_object(text) if text.lstrip().startswith("{") else LoraModule.fields_of(text)
    try:
        return msgspec.convert(given, LoraModule)
    except msgspec.ValidationError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH") from None


def speculative_config(text: str) -> SpeculativeConfig:
    try:
        return msgspec.convert(json_object(text), SpeculativeConfig)
    except msgspec.ValidationError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
