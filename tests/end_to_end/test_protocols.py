"""What holds on every route: one cache, one set of options, one set of defaults."""

import json

import anthropic
import httpx
import pytest
from openai.types.chat import ChatCompletion

from foveal.server import exchange
from tests.support.checkpoints import ROWS, SPECIAL, TILE, save_text_model
from tests.support.pictures import noise, user
from tests.support.protocols import (
    BATCH,
    CHAT,
    COMPLETIONS,
    IMAGE_ROUTES,
    INVOCATIONS,
    MESSAGES,
    RESPONSES,
    ask,
    prompt_tokens,
    question,
    reuse,
)
from tests.support.servers import serving, tokens_of

each_route = pytest.mark.parametrize("route", IMAGE_ROUTES)
ONE_TILE = {"mm_processor_kwargs": {"max_pixels": TILE**2}}


@each_route
async def test_an_image_sent_on_one_protocol_is_a_hit_on_the_others(server, route):
    picture, salt = noise(70), {"cache_salt": f"first on {route}"}
    first = await ask(server, route, picture, beside={"uuid": "seventy"}, **salt)
    assert reuse(first)["encoded_tokens"] == reuse(first)["multimodal_tokens"]["image"] > ROWS
    for other in IMAGE_ROUTES:
        for reply in (
            await ask(server, other, picture, **salt),
            await ask(server, other, None, beside={"uuid": "seventy"}, **salt),
        ):
            assert (prompt_tokens(reply), reuse(reply)["encoded_tokens"]) == (prompt_tokens(first), 0)
            assert reuse(reply)["cached_tokens"] > prompt_tokens(first) - 17
    assert (await ask(server, route, None, beside={"uuid": "seventy"})).json()["error"][
        "type"
    ] == "media_cache_miss"


@each_route
async def test_options_change_the_count_on_the_request_and_on_one_part(server, oracle, route):
    picture = noise(71)
    whole, small = (
        len(oracle.inputs([user(picture, "what?")], do_image_splitting=split).input_ids[0])
        for split in (True, False)
    )
    assert prompt_tokens(await ask(server, route, picture)) == whole > small
    assert prompt_tokens(await ask(server, route, picture, **ONE_TILE)) == small
    body = question(route, picture, picture)
    (message,) = body.get("input") or (body["messages"][0] if route == BATCH else body["messages"])
    message["content"][1] |= ONE_TILE
    rows = reuse(await ask(server, route, picture))["multimodal_tokens"]["image"]
    assert reuse(await server.http.post(route, json=body))["multimodal_tokens"] == {"image": rows + ROWS}


@each_route
async def test_a_typed_placeholder_is_text_null_is_the_default_and_unknown_fields_atextd(server, route):
    plain = await server.http.post(route, json=question(route, noise(72), text="<image>"))
    assert prompt_tokens(plain) == await server.count([user(noise(72), "<image>")])
    assert "warnings" not in plain.json()
    nulls = dict.fromkeys(
        ["model", "stream", "tools", "tool_choice", "top_p", "metadata", "chat_template_kwargs"]
    )
    body = (
        question(route, noise(72), text="<image>", uuid=None, detail=None, mood=1) | nulls | {"colour": "red"}
    )
    reply = await server.http.post(route, json=body)
    assert prompt_tokens(reply) == prompt_tokens(plain)
    assert [text.split("'")[1].split(".")[-1] for text in reply.json()["warnings"]] == ["colour", "mood"]
    async with server.http.stream("POST", route, json=body | {"stream": True}) as stream:
        events = [json.loads(line[6:]) async for line in stream.aiter_lines() if line.startswith("data: {")]
    assert [event.get("warnings") for event in events] == [
        reply.json()["warnings"],
        *[None] * (len(events) - 1),
    ]


@each_route
async def test_a_url_that_fails_is_a_400_that_names_it(server, site, route):
    url, body = site.url("/nothing"), question(route, None, uuid="gone")
    (message,) = body.get("input") or (body["messages"][0] if route == BATCH else body["messages"])
    message["content"][0] |= (
        {"source": {"type": "url", "url": url}} if route == MESSAGES else {"image_url": url}
    )
    reply = await server.http.post(route, json=body | {"stream": True})
    assert (reply.status_code, url in reply.json()["error"]["message"]) == (400, True)


async def test_streams_of_every_protocol_hear_keep_alives_and_go_on_when_the_engine_dies(
    tiny_vision, monkeypatch
):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.002)

    async def read(route, kill):
        body = question(route, noise(73)) | {"stream": True, "max_tokens": 300, "ignore_eos": True}
        deltas, waits = [], 0
        async with server.http.stream("POST", route, json=body) as stream:
            async for line in stream.aiter_lines():
                if any(sign in line for sign in ('"keep_alive"', '"ping"', '"response.in_progress"')):
                    waits += bool(deltas) and not kill
                elif line.startswith("data: {") and "delta" in line:
                    event = json.loads(line[6:])
                    deltas.append(event["choices"][0]["delta"] if "choices" in event else event.get("delta"))
                    if kill:
                        kill = await server.kill_the_engine()
        return deltas, waits

    async with serving(tiny_vision) as server:
        for restarts, route in enumerate([BATCH, RESPONSES, MESSAGES, INVOCATIONS], 1):
            (expected, _), (deltas, waits) = await read(route, False), await read(route, True)
            assert (deltas, waits > 0, server.pipeline.backend.interrupted) == (expected, True, restarts)


async def test_a_batch_gives_each_conversation_its_own_answer(server):
    chats = [[user(noise(74), "what?")], [user("the quick")], [user(noise(75), noise(74), "and?")]]
    alone = [await server.chat(chat) for chat in chats]
    body = {"messages": chats, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    reply = await server.strict.post("/chat/completions/batch", body=body, cast_to=ChatCompletion)
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(
        enumerate(map(tokens_of, alone))
    )
    assert reply.usage.prompt_tokens == sum(single.usage.prompt_tokens for single in alone)
    for messages, param in [
        ([], "messages"),
        (chats[0], "messages[0]"),
        ([chats[1], []], "messages[1]"),
        ([chats[1], [{}]], "messages[1][0].role"),
    ]:
        assert (await server.post(messages, BATCH)).json()["error"]["param"] == param


async def test_invocations_choose_a_route_by_the_body(server):
    for route, kind in [(CHAT, "chat.completion"), (COMPLETIONS, "text_completion"), (RESPONSES, "response")]:
        assert (await server.http.post(INVOCATIONS, json=question(route))).json()["object"] == kind
    refusal = await server.http.post(INVOCATIONS, json={"inputs": "a"})
    assert (refusal.status_code, "messages" in refusal.text) == (400, True)


async def test_the_model_s_own_sampling_defaults_hold_on_every_route(tmp_path):
    save_text_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 1, "temperature": 5.0, "eos_token_id": 1}'
    )

    async def answers(route, **fields):
        body = question(route) | {"temperature": None, "max_tokens": 12, "ignore_eos": True} | fields
        replies = [(await server.http.post(route, json=body)).json() for _ in range(2)]
        return {
            json.dumps(response.get("choices") or response.get("content") or response["output"][0]["content"])
            for response in replies
        }

    async with serving(tmp_path) as server:
        for route in [*IMAGE_ROUTES, COMPLETIONS]:
            assert (len(await answers(route)), len(await answers(route, top_k=0))) == (1, 2)


TEMPLATE = "{{ greeting or 'hi' }}:{{ messages[0].content }}{{ 1 // (zero | default(1)) }}"


@pytest.fixture(scope="module")
async def deployed(tiny_vision, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "own.jinja"
    file.write_text(TEMPLATE, "utf-8-sig")
    settings = {"api_key": ("none", "second"), "allowed_origins": ("https://app.example",)}
    async with serving(tiny_vision, chat_template=str(file), **settings) as running:
        running.http.headers["x-api-key"] = "none"
        yield running


async def test_a_template_of_the_server_s_own_gets_the_request_s_variables_as_text(deployed, oracle):
    kwargs = {"chat_template_kwargs": {"greeting": ["<image>"]}}
    plain, greeted = [(await deployed.chat([user("a")], **extra)).prompt_token_ids for extra in ({}, kwargs)]
    assert [oracle.tokenizer.decode(ids) for ids in (plain, greeted)] == ["hi:a1", "['<image>']:a1"]
    assert SPECIAL.index("<image>") not in greeted
    for route in IMAGE_ROUTES:
        reply = await deployed.http.post(route, json=question(route, text="a") | kwargs)
        assert prompt_tokens(reply) == len(greeted)
        for name in ("zero", "chat_template", "messages"):
            assert (await ask(deployed, route, chat_template_kwargs={name: 0})).status_code == 400


async def test_only_an_allowed_origin_s_pages_may_call(deployed, server):
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }

    async def allowed(url, origin):
        async with httpx.AsyncClient(base_url=url, headers={"origin": origin}) as browser:
            replies = await browser.options(CHAT, headers=asks), await browser.post(CHAT, json={})
        return [(reply.status_code, reply.headers.get("access-control-allow-origin")) for reply in replies]

    assert await allowed(deployed.url, "https://app.example") == [
        (200, "https://app.example"),
        (401, "https://app.example"),
    ]
    assert await allowed(deployed.url, "https://app.example.net") == [(400, None), (401, None)]
    assert await allowed(server.url, "https://app.example") == [(403, None), (403, None)]


async def test_ping_needs_no_key_and_anthropic_s_client_gets_its_own_errors(deployed):
    async with httpx.AsyncClient(base_url=deployed.url) as http:
        assert [(await http.request(method, "/ping")).status_code for method in ("GET", "POST")] == [200, 200]
        assert (await http.post(INVOCATIONS, json=question(CHAT))).status_code == 401
    body = {"model": "model", "max_tokens": 1, "messages": [user("a")]}
    assert (await deployed.anthropic.messages.create(**body)).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        await deployed.anthropic.with_options(api_key="wrong").messages.create(**body)
    assert (
        anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    )


async def test_a_response_is_unknown_to_another_key_and_another_salt(deployed):
    name = (await ask(deployed, RESPONSES)).json()["id"]
    body = question(RESPONSES) | {"previous_response_id": name}
    other = {"x-api-key": "second"}
    replies = [
        await deployed.http.post(RESPONSES, json=body, headers=other),
        await deployed.http.post(RESPONSES, json=body | {"cache_salt": "s"}),
        await deployed.http.get(f"{RESPONSES}/{name}", headers=other),
        await deployed.http.delete(f"{RESPONSES}/{name}", headers=other),
        await deployed.http.post(RESPONSES, json=body),
    ]
    assert [reply.status_code for reply in replies] == [404, 404, 404, 404, 200]
