"""What the protocols share in writing a reply: the base structs, ids, and errors as JSON."""

import uuid
from typing import Any, ClassVar, Literal, TypeVar, cast

import msgspec
from msgspec import Struct
from starlette.responses import Response

from foveal.errors import EngineError, RequestError

T = TypeVar("T")
Json = dict[str, Any]
Failure = RequestError | EngineError

ENTRY_BYTES = 512  # the memory that a token, or one of its alternatives, takes until its reply is sent

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Reply(Struct, kw_only=True, omit_defaults=True):
    """A reply, or one event of a stream. A field with a default is left out of the JSON until it is set."""

    other_media_types: ClassVar[tuple[str, ...]] = ()  # what the route can send instead, for /openapi.json

    warnings: list[str] | None = None  # a stream has them on its first event


class GenerationReply(Reply, kw_only=True):
    other_media_types = ("text/event-stream",)

    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None


class ErrorDetail(Struct, omit_defaults=True):
    message: str
    type: str
    param: str | None
    code: int | None = None

    @classmethod
    def of(cls, error: Failure) -> "ErrorDetail":
        return cls(str(error), error.type, error.param, error.status)


class OpenAIError(Struct):
    error: ErrorDetail


class AnthropicError(Struct):
    type: Literal["error"]
    error: ErrorDetail


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def error_body(error: Failure, path: str = "") -> OpenAIError | AnthropicError:
    if not is_anthropic(path):
        return OpenAIError(ErrorDetail.of(error))
    kind = _ANTHROPIC_TYPES.get(error.status, error.type)
    return AnthropicError("error", ErrorDetail(str(error), kind, error.param))


def error_response(error: Failure, path: str) -> Response:
    body = msgspec.json.encode(error_body(error, path))
    return Response(body, error.status, error.headers, "application/json")


def pre_encoded(value: T) -> T:
    """Encode a part of a large reply now. Encoding all of it in one call would hold up every stream."""
    return cast(T, msgspec.Raw(msgspec.json.encode(value)))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
