"""The one place where `extra_args` is built and checked, for every route and for Python."""

from collections.abc import Mapping
from typing import Any

import msgspec

from foveal.errors import bad_request, quoted
from foveal_shared.sampling import TRANSFER_KEYS


def merge_extra_args(xargs: Mapping[str, Any] | None, typed: Mapping[str, Any]) -> dict[str, Any] | None:
    """A copy of `vllm_xargs`, with those of the typed transfer fields that were given laid over it."""
    for key in TRANSFER_KEYS:
        if key in (xargs or {}):
            raise bad_request(f"vllm_xargs.{key}", f"is reserved; send {key} as a field of the request")
    merged = _copy(xargs or {}, "vllm_xargs")
    for key in TRANSFER_KEYS:
        if typed[key] is not None:
            merged[key] = _copy(_as_dict(typed[key], key), key)
    return merged or None


def check_extra_args(given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A copy of a Python caller's `extra_args`, which is where its transfer parameters stand."""
    for key in TRANSFER_KEYS:
        if given and key in given:
            _as_dict(given[key], f"extra_args.{key}")
    return _copy(given, "extra_args") if given else None


def _as_dict(value: object, param: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise bad_request(param, f"must be an object (a dict), but is {quoted(value)}")
    return value


def _copy(value: Mapping[str, Any], param: str) -> dict[str, Any]:
    """Through the wire's own format, so that what passes here can be sent."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=dict[str, Any])
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise bad_request(param, f"cannot be sent to the engine: {error}") from error
