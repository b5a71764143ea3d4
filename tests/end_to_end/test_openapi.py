"""`/openapi.json` is valid, and true of real requests and replies."""

import jsonschema
import openapi_spec_validator
import pytest

from tests.support.clips import film, moving, video
from tests.support.pictures import data_url, encoded, image, noise, user
from tests.support.servers import serving
from tests.support.sounds import melody, recording

PICTURE = data_url(encoded(noise(1)))
PARTS = [
    image(noise(1), uuid="described", mm_processor_kwargs={"max_pixels": 1}),
    video(film(moving(3))),
    "a",
]
CHAT = {"messages": [user(*PARTS)], "max_tokens": 2, "logit_bias": {"7": 1}, "logprobs": True, "new": 1}
BLOCK = {"type": "image", "source": {"type": "url", "url": PICTURE}}
MESSAGE = {"messages": [{"role": "user", "content": [BLOCK]}], "max_tokens": 2}
SCORES = {"echo": True, "logprobs": 1, "prompt_logprobs": 1}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": {"messages": [[user("a")], [user("b")]], "max_tokens": 2},
    "/v1/completions": {"prompt": "a b", "return_token_ids": True} | SCORES,
    "/v1/responses": {"input": [user({"type": "input_image", "image_url": PICTURE})], "max_output_tokens": 2},
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
    "/invocations": {"prompt": "a"},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [7]},
}
POOLING = {
    "/v1/embeddings": {"input": ["a", {"content": user(noise(1))["content"]}], "dimensions": 3},
    **{f"{v}/rerank": {"query": "a", "documents": ["b", {"text": "c"}]} for v in ("/v1", "/v2", "")},
    **{f"{v}/score": {"queries": "a", "documents": ["b"]} for v in ("/v1", "")},
}
SOUNDS = ("/v1/audio/transcriptions", "/v1/audio/translations")
PLAIN = ("/v1/models", "/version", "/health", "/ping")


@pytest.fixture(scope="module")
async def described(shared_server):
    return (await shared_server.http.get("/openapi.json")).json()


def check(described, value, holder):
    schema = holder["content"]["application/json"]["schema"] | {"components": described["components"]}
    jsonschema.Draft202012Validator(schema).validate(value)


def check_reply(described, reply, path, status=200):
    assert reply.status_code == status, reply.text
    replies = described["paths"][path][reply.request.method.lower()]["responses"]
    check(described, reply.json(), replies["200" if status == 200 else "default"])


def test_it_is_valid_and_has_every_route(described):
    openapi_spec_validator.validate(described)
    assert set(described["paths"]) == {
        *BODIES,
        *POOLING,
        *SOUNDS,
        *PLAIN,
        "/metrics",
        "/playground/describe",
        "/v1/responses/{id}",
        "/v1/models/{id}",
    }


@pytest.mark.parametrize("path", BODIES)
async def test_a_body_its_reply_and_an_error_have_their_shapes(server, described, path):
    wanted = described["paths"][path]["post"]["requestBody"]
    check(described, BODIES[path], wanted)
    check_reply(described, await server.http.post(path, json=BODIES[path]), path)
    wrong = dict.fromkeys(("messages", "prompt", "input", "tokens", "file_url", "queries"), 1)
    check_reply(described, await server.http.post(path, json=wrong), path, 400)
    with pytest.raises(jsonschema.ValidationError):
        check(described, wrong, wanted)


async def test_vectors_and_scores_have_their_shapes_and_invocations_find_their_routes(tiny_vision, described):
    async with serving(tiny_vision, runner="pooling") as server:
        for path, body in POOLING.items():
            replies = {route: await server.http.post(route, json=body) for route in (path, "/invocations")}
            for route, reply in replies.items():
                check(described, body, described["paths"][route]["post"]["requestBody"])
                check_reply(described, reply, route)
            assert replies[path].json().keys() == replies["/invocations"].json().keys()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("part", [{"type": "hologram"}, {"type": "text", "text": 1}])
def test_the_parts_of_a_message_are_described(described, path, part):
    body = {"input" if path == "/v1/responses" else "messages": [user(part)]}
    with pytest.raises(jsonschema.ValidationError):
        check(described, body, described["paths"][path]["post"]["requestBody"])


async def test_a_reply_s_schema_names_all_its_fields(server, described):
    for path, name in (("/v1/responses", "Response"), ("/v1/chat/completions", "ChatCompletion")):
        reply = (await server.http.post(path, json=BODIES[path])).json()
        assert reply.keys() <= described["components"]["schemas"][name]["properties"].keys()


async def test_the_other_replies_have_their_shapes(server, whisper, described):
    for path in PLAIN:
        check_reply(described, await server.http.get(path), path)
    stored = (await server.http.post("/v1/responses", json=BODIES["/v1/responses"])).json()["id"]
    for method in ("GET", "DELETE"):
        check_reply(
            described, await server.http.request(method, f"/v1/responses/{stored}"), "/v1/responses/{id}"
        )
    fields = {"response_format": "verbose_json", "max_completion_tokens": 4}
    for path in SOUNDS:
        check_reply(
            described, await whisper.http.post(path, data=fields, files={"file": recording(melody())}), path
        )


async def test_a_file_s_description_has_its_shape(server, described):
    path = "/playground/describe"
    for file in encoded(noise(1)), film(moving(3)), encoded(noise(1), "PDF"):
        check_reply(described, await server.http.post(path, files={"file": file}), path)
    check_reply(described, await server.http.post(path, json={}), path, 400)
