"""`/openapi.json`. A body's fields come from the structs that read it, so none can be left out."""

from collections.abc import Collection, Sequence
from importlib.metadata import version

import msgspec

from foveal.server.openapi.shapes import FIELDS, SHAPES, STREAMED, ref
from foveal.server.routes import Body, Plain, Post
from foveal.server.service import Json

_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_HEADERS = {
    "X-Request-Id": {"description": "The request's own, or a new one.", "schema": {"type": "string"}},
    "Server-Timing": {"description": "Milliseconds in each stage so far.", "schema": {"type": "string"}},
}
_FILE = {"type": "string", "format": "binary"}


def describe(routes: Sequence[Post | Plain], open_paths: Collection[str] | None) -> Json:
    """`open_paths` is `None` for a server without keys."""
    paths: Json = {}
    for route in routes:
        needs_key = open_paths is not None and route.path not in open_paths
        security: Json = {"security": [{name: []} for name in _KEYS]} if needs_key else {}
        methods = route.methods if isinstance(route, Plain) else ["POST"]
        paths[route.path] = {method.lower(): _operation(route, method) | security for method in methods}
    about = "A serving engine for models that read images, video and sound."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foveal", "version": version("foveal"), "description": about},
        "paths": paths,
        "components": {"schemas": SHAPES, "securitySchemes": _KEYS},
    }


def _operation(route: Post | Plain, method: str) -> Json:
    reply = "Deleted" if method == "DELETE" else route.reply
    content: Json = {"text/plain" if reply == "Metrics" else "application/json": {"schema": ref(reply)}}
    content |= {kind: {"schema": {"type": "string"}} for kind in STREAMED.get(reply, ())}
    error = "AnthropicError" if route.path.startswith("/v1/messages") else "Error"
    failure = {"application/json": {"schema": ref(reply if reply == "Health" else error)}}
    operation: Json = {
        "operationId": method.lower() + route.path.replace("/", "_").replace("{id}", "by_id"),
        "summary": route.summary,
        "responses": {
            "200": {"description": "The answer.", "headers": _HEADERS, "content": content},
            "default": {"description": "Why there is none.", "headers": _HEADERS, "content": failure},
        },
    }
    if isinstance(route, Post):
        operation["requestBody"] = {"required": True, "content": _bodies(route)}
    elif "{id}" in route.path:
        operation["parameters"] = [
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
            {"name": "cache_salt", "in": "query", "schema": {"type": "string"}},
        ]
    return operation


def _bodies(route: Post) -> Json:
    forms = [_schema(body, route.path) for body in route.bodies]
    content = {"application/json": {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}}
    if route.takes_files:
        with_file = forms[-1] | {"properties": forms[-1]["properties"] | {"file": _FILE}}
        content |= {"multipart/form-data": {"schema": with_file}, "audio/*": {"schema": _FILE}}
    return content


def _schema(body: Body, path: str) -> Json:
    """A field that its struct leaves open takes its shape from `FIELDS`."""
    shapes = {
        name: shape
        for prefix, own in FIELDS.items()
        if path.startswith(prefix)
        for name, shape in own.items()
    }
    fields = [field for kind in body for field in msgspec.structs.fields(kind) if field.name != "file"]
    return {
        "type": "object",
        "properties": {own.name: shapes.get(own.name) or _shape_of(own.type) for own in fields},
        "required": [own.name for own in fields if own.required],
    }


def _shape_of(kind: object) -> Json:
    """Keys in JSON are strings, also where they stand for numbers."""
    return msgspec.json.schema(dict[str, float] | None if kind == dict[int, float] | None else kind)
