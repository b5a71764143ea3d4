"""Build `/openapi.json` from the structs that read the requests and write the replies."""

from collections.abc import Collection, Sequence

import msgspec

from foveal.server.openai.responses.reply import DeletedResponse
from foveal.server.reading.fields import schema_of
from foveal.server.routes import VERSION, ApiRoute, Health
from foveal.server.writing import AnthropicError, Json, OpenAIError, is_anthropic

_TEXT, _FILE = {"type": "string"}, {"type": "string", "format": "binary"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_HEADERS = {
    "X-Request-Id": {"description": "The id that the request gave, or a new one.", "schema": _TEXT},
    "Server-Timing": {"description": "Milliseconds in each stage so far.", "schema": _TEXT},
}


def describe(routes: Sequence[ApiRoute], open_paths: Collection[str] | None, root_path: str) -> Json:
    """Return the OpenAPI document. `open_paths` need no API key, and are `None` on a server without keys."""
    paths: Json = {}
    components: Json = {}
    for route in routes:
        needs_key = open_paths is not None and route.path not in open_paths
        security: Json = {"security": [{name: []} for name in _KEYS]} if needs_key else {}
        route = route._replace(path=route.path.replace(":path}", "}"))
        paths[route.path] = {m.lower(): _operation(route, m, components) | security for m in route.methods}
    about = "A serving engine for models that read images, video and sound."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foveal", "version": VERSION, "description": about},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEYS},
    }


def _operation(route: ApiRoute, method: str, components: Json) -> Json:
    """Describe one method of a route, and add the schemas that it refers to to `components`."""
    replies = [DeletedResponse] if method == "DELETE" else route.replies
    error = Health if Health in replies else AnthropicError if is_anthropic(route.path) else OpenAIError
    (failure, *successes), found = msgspec.json.schema_components(
        [error, *replies], ref_template="#/components/schemas/{name}"
    )
    components |= found
    content = _json_content(successes) if replies else {"text/plain": {"schema": _TEXT}}
    content |= {kind: {"schema": _TEXT} for reply in replies for kind in reply.other_media_types}
    operation: Json = {
        "operationId": method.lower() + route.path.replace("/", "_").replace("{id}", "by_id"),
        "summary": route.summary,
        "responses": {
            "200": {"description": "The answer.", "headers": _HEADERS, "content": content},
            "default": {"description": "An error.", "headers": _HEADERS, "content": _json_content([failure])},
        },
    }
    if forms := [schema_of(*body) for body in route.bodies]:
        bodies = _json_content(forms)
        if route.files:
            with_file = forms[-1] | {"properties": forms[-1]["properties"] | {"file": _FILE}}
            bodies |= {"multipart/form-data": {"schema": with_file}, "audio/*": {"schema": _FILE}}
        operation["requestBody"] = {"required": True, "content": bodies}
    elif "{id}" in route.path:
        operation["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": _TEXT}]
        if "DELETE" in route.methods:  # what can be deleted belongs to a tenant
            operation["parameters"].append({"name": "cache_salt", "in": "query", "schema": _TEXT})
    return operation


def _json_content(schemas: Sequence[Json]) -> Json:
    return {"application/json": {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}}
