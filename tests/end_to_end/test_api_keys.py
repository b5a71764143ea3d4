"""`--api-key`: who is let in, and that tenants share nothing."""

import os
import re

import httpx
import openai
import pytest

from tests.support.pictures import image, noise, user
from tests.support.servers import details, foveal_serve


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, tiny_vision):
    with foveal_serve(tmp_path_factory.mktemp("keys"), tiny_vision, "--api-key", "first", "second") as server:
        yield server
        assert not re.search(r"\b(first|second)\b", server.log.read_text())


def ask(server, key, part, **fields):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as client:
        return client.chat.completions.create(
            model="", messages=[user(part)], max_tokens=1, extra_body=fields
        )


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/detokenize", "/health/"),
        *("/new", "/metrics", "/openapi.json", "/playground/__init__.py"),
    ],
)
@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer firs", "Bearer first second", "Basic first", "first"]
)
def test_every_path_but_health_and_the_playground_needs_a_key(keyed, path, header):
    for method in ("GET", "POST"):
        reply = httpx.request(method, keyed.url + path, headers={"authorization": header} if header else {})
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, 401)
        assert reply.headers["www-authenticate"] == "Bearer"


def test_health_is_open_and_either_header_bears_any_key(keyed):
    assert httpx.get(f"{keyed.url}/health").status_code == 200
    for headers in (
        {"authorization": "bearer first"},
        {"x-api-key": "second", "authorization": "Bearer none"},
    ):
        assert httpx.get(f"{keyed.url}/v1/models", headers=headers).status_code == 200
    with pytest.raises(openai.AuthenticationError, match="not one of this server's"):
        ask(keyed, "third", "hello")


def test_tenants_share_no_cache_entry(keyed):
    for key, salt in [
        ("first", None),
        ("second", None),
        ("first", ""),
        ("first", "second"),
        ("second", "first"),
    ]:
        new, again = (details(ask(keyed, key, noise(0), cache_salt=salt)) for _ in range(2))
        assert (new.cached_tokens, new.encoded_tokens) == (0, new.multimodal_tokens["image"])
        assert (again.cached_tokens > 0, again.encoded_tokens) == (True, 0)


def test_a_name_belongs_to_the_key_that_bound_it_on_any_route(keyed):
    body = {"messages": [user(image(noise(1), uuid="mine"))]}
    httpx.post(f"{keyed.url}/tokenize", json=body, headers={"x-api-key": "first"}).raise_for_status()
    assert details(ask(keyed, "first", image(None, uuid="mine"))).multimodal_tokens
    with pytest.raises(openai.BadRequestError, match="names no image here"):
        ask(keyed, "second", image(None, uuid="mine"))


def test_the_key_and_the_limits_may_come_from_the_environment_and_the_flags(tmp_path, tiny_vision):
    flags = ["--limit-mm-per-prompt", '{"image": 0}', "--max-body-mb", 0.1, "--max-num-queued-reqs", 2]
    with foveal_serve(tmp_path, tiny_vision, *flags, env=os.environ | {"FOVEAL_API_KEY": "secret"}) as server:
        assert ask(server, "secret", "hello").choices
        for key, part, fields, cause in [
            ("none", "hello", {}, "401"),
            ("secret", noise(0), {}, "--limit-mm-per-prompt"),
            ("secret", "a" * 2**17, {}, "--max-body-mb"),
            ("secret", "hello", {"n": 3}, "--max-num-queued-reqs"),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause):
                ask(server, key, part, **fields)
