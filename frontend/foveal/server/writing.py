"""An error as JSON: in Anthropic's shape under its routes, and in OpenAI's everywhere else."""

import msgspec
from starlette.responses import Response

from foveal.errors import EngineError, RequestError

Failure = RequestError | EngineError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_body(error: Failure, path: str = "") -> dict[str, object]:
    fields = {"message": str(error), "type": error.type, "param": error.param}
    if f"{path}/".startswith("/v1/messages/"):
        return {"type": "error", "error": fields | {"type": _ANTHROPIC_TYPES.get(error.status, error.type)}}
    return {"error": {**fields, "code": error.status}}


def error_response(error: Failure, path: str) -> Response:
    response = json_response(error_body(error, path), error.status)
    response.headers.update(error.headers)
    return response
