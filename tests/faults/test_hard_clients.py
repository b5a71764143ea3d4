"""Other sites' pages, silent connections, and bodies that are mostly work."""

import asyncio
import resource
import socket
import threading

import httpx
import psutil
import pytest

from foveal.inputs import tokenizer
from foveal.server.openai import messages
from tests.support.checkpoints import save_text_model
from tests.support.pictures import image, noise, user
from tests.support.servers import FOVEAL, foveal_serve, serving

MIB = 2**20


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "evil.example"},
        {"host": "127.0.0.1.evil.example:80", "origin": "http://127.0.0.1.evil.example:80"},
    ],
)
async def test_another_site_s_page_cannot_use_a_server_without_a_key(server, headers):
    body = {"messages": [user(image(noise(1), uuid="planted"))]}
    reply = await server.http.post("/tokenize", json=body, headers=headers | {"content-type": "text/plain"})
    flag = "--allowed-hosts" if "host" in headers else "--allowed-origins"
    assert (reply.status_code, flag in reply.text) == (403, True)
    assert "media_cache_miss" in (await server.post([user(image(None, uuid="planted"))])).text


async def test_the_server_s_own_page_and_named_sites_pass(tiny_vision):
    named = {"allowed_origins": ("https://app.example",), "allowed_hosts": ("proxy.example",)}
    async with serving(tiny_vision, **named) as server:
        for headers in (
            {"origin": server.url},
            {"host": "LocalHost:1", "origin": "http://localhost:1"},
            {"host": "[::1]:1"},
            {"origin": "https://app.example"},
            {"host": "proxy.example:443"},
            {"origin": "https://proxy.example"},
        ):
            assert (await server.http.get("/v1/models", headers=headers)).status_code == 200


async def test_a_huge_prompt_is_refused_after_about_a_context_s_worth_of_tokenizing(tmp_path, monkeypatch):
    context, lengths, encode = 131072, [], tokenizer._encode
    async with serving(save_text_model(tmp_path, max_position_embeddings=context), kv_cache_mb=64) as server:
        monkeypatch.setattr(
            tokenizer, "_encode", lambda *given: lengths.append(len(given[1])) or encode(*given)
        )
        reply = await server.post([user("a1 " * 1_000_000)])
        assert (reply.status_code, "too long" in reply.text) == (400, True)
        assert (sum(lengths) < 3 * context, max(lengths) < context) == (True, True)
        assert context < await server.count([user("a1 " * 80_000)])  # still counted, though it does not fit
        assert await server.count([user(" describe" * 100_000)]) < context


async def test_many_empty_messages_are_read_and_rendered_off_the_event_loop(server, monkeypatch):
    threads = set()

    def noting(function):
        return lambda *given, **more: threads.add(threading.current_thread()) or function(*given, **more)

    template = server.pipeline.checkpoint.template
    monkeypatch.setattr(messages, "_message", noting(messages._message))
    monkeypatch.setattr(template, "render", noting(template.render))
    assert (await server.post([{"role": "user", "content": ""}] * 25_000)).status_code == 400
    assert threads
    assert threading.current_thread() not in threads


@pytest.fixture(scope="module")
def command(tiny_vision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few-files")
    (program := folder / "foveal").write_text(f'#!/bin/sh\nulimit -n 1024\nexec "{FOVEAL}" "$@"\n')
    program.chmod(0o700)
    with foveal_serve(folder, tiny_vision, program=program) as running:
        yield running


def test_silent_connections_give_way_to_real_requests(command):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    silent = [socket.create_connection(("127.0.0.1", httpx.URL(command.url).port)) for _ in range(1100)]
    try:
        assert httpx.get(f"{command.url}/health").status_code == 200
        body = {"messages": [user(noise(1))], "max_tokens": 8, "structured_outputs": {"regex": "ab"}}
        reply = httpx.post(f"{command.url}/v1/chat/completions", json=body, timeout=60)
        assert reply.json()["choices"][0]["message"]["content"] == "ab"
    finally:
        for connection in silent:
            connection.close()


async def test_the_memory_of_refused_bodies_is_returned(command):
    server = psutil.Process(command.process.pid)
    before = server.memory_info().rss
    body = b'{"messages": [{"role": "user", "content": "' + b"a" * 50 * MIB + b'"}]}'
    async with httpx.AsyncClient(base_url=command.url, timeout=120) as http:
        for text in (body, body[:-1], body.replace(b"user", b"nobody")):
            replies = await asyncio.gather(
                *(http.post("/v1/chat/completions", content=text) for _ in range(3))
            )
            assert [reply.status_code for reply in replies] == [400] * 3
    async with asyncio.timeout(20):
        while server.memory_info().rss > before + 40 * MIB:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
