"""What docs/deploying.md describes, with the real command, the `openai` client and nginx."""

import asyncio
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import openai
import pytest
import trustme
from playwright.async_api import expect

from tests.support.browser import chromium, needs_chromium, visiting
from tests.support.checkpoints import save_text_model
from tests.support.hub import hub_at, publish
from tests.support.live import GREEDY, Live, text_of
from tests.support.pictures import encoded, noise, user
from tests.support.servers import FOVEAL, foveal_serve, refusal
from tests.support.stores import free_port

PAGE = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
MESSAGES, KEY = [user(noise(1), "What is it?")], "0123"
AUTHORITY = trustme.CA()
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:%d ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; %s }
}
"""


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, issued = tmp_path_factory.mktemp("deploying"), AUTHORITY.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    AUTHORITY.cert_pem.write_to_path(folder / "authority.pem")
    AUTHORITY.private_key_pem.write_to_path(folder / "foreign.pem")
    (folder / "foveal.yaml").write_text(example("yaml") + f"api-key: {KEY}\nroot-path: /vision\n")
    return folder


@pytest.fixture(scope="module")
def trusted(folder):
    return ssl.create_default_context(cafile=folder / "authority.pem")


@contextmanager
def deployed(folder, model, *flags):
    local = "--host", "127.0.0.1", "--dtype", "float32", "--max-model-len", "4k"
    with foveal_serve(folder, model, "--config", "foveal.yaml", *local, *flags) as command:
        yield command


@pytest.fixture(scope="module")
def plain(folder, tiny_vision):
    with deployed(folder, tiny_vision) as command:
        yield command


@pytest.fixture(scope="module", params=["removes the prefix", "keeps the prefix"])
def proxy(request, folder, plain):
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("nginx is not installed")
    target, port = plain.url + "/" * request.param.startswith("removes"), free_port()
    location = example("nginx").replace("http://127.0.0.1:8000/", target)
    (folder / f"{port}.conf").write_text(NGINX % (port, location))
    with subprocess.Popen([program, "-e", "stderr", "-p", folder, "-c", f"{port}.conf"]) as nginx:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert nginx.poll() is None
            yield f"https://127.0.0.1:{port}/vision"
        finally:
            nginx.terminate()


def client_of(url, trusted):
    http = openai.DefaultAsyncHttpxClient(verify=trusted)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http, max_retries=0)


async def streams_and_talks(client, trusted, oracle):
    expected = oracle.chat(MESSAGES, 6, True).texts
    fields = {"model": "gpt-4o", "messages": MESSAGES, "temperature": 0, "extra_body": {"ignore_eos": True}}
    stream = await client.chat.completions.create(**fields, max_tokens=6, stream=True)
    chunks = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) in expected
    assert {chunk.model for chunk in chunks} == {"vision"}
    async with client.realtime.connect(model="gpt-4o", websocket_connection_options={"ssl": trusted}) as link:
        live = Live(link)
        await live.update(**GREEDY)
        await live.add(noise(1))
        assert text_of(await live.ask("What is it?")) in expected


def stops_after_its_stream(command, trusted):
    """These clients read nothing between requests, so they never answer the end of TLS."""
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    settings = {"base_url": command.url, "verify": trusted, "headers": {"x-api-key": KEY}}
    with httpx.Client(**settings) as idle, httpx.Client(**settings) as busy:
        assert idle.get("/health").status_code == 200
        with busy.stream("POST", "/v1/completions", json=body) as stream:
            command.process.terminate()
            text = stream.read().decode()
        assert ('"finish_reason":"length"' in text, text.endswith("[DONE]\n\n")) == (True, True)
        assert command.process.wait(20) == 0


async def test_the_openai_client_streams_over_tls_and_the_server_stops_beside_idle_clients(
    folder, tiny_vision, trusted, oracle
):
    (folder / "tls").mkdir()
    for name in ("foveal.yaml", "cert.pem", "key.pem"):
        shutil.copy(folder / name, folder / "tls")
    flags = "--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem"
    with deployed(folder / "tls", tiny_vision, *flags) as command:
        with pytest.raises(httpx.TransportError):
            await asyncio.to_thread(httpx.get, command.url.replace("https", "http") + "/health")
        async with client_of(command.url, trusted) as client:
            await streams_and_talks(client, trusted, oracle)
            await asyncio.to_thread(stops_after_its_stream, command, trusted)
    assert "Traceback" not in command.log.read_text()


async def test_the_openai_client_streams_through_nginx_under_a_prefix(proxy, trusted, oracle):
    async with client_of(proxy, trusted) as client:
        await streams_and_talks(client, trusted, oracle)


def test_the_other_routes_and_their_keys_work_under_a_prefix(proxy, trusted):
    with httpx.Client(base_url=proxy, verify=trusted) as http:
        assert [http.get(path).status_code for path in ("/health", "/health/", "/", "/version")] == [
            *[200] * 3,
            401,
        ]
        http.headers["authorization"] = f"Bearer {KEY}"
        assert http.get("/version").json() == {"version": version("foveal")}
        assert http.get("/openapi.json").json()["servers"] == [{"url": "/vision"}]
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("vision", 4000), ("gpt-4o", 4000)]
        assert http.get("/v1/models/gpt-4o").json() == cards[1]
        assert "this server has 'vision', 'gpt-4o'" in http.get("/v1/models/other").json()["error"]["message"]


def test_the_prefix_alone_leads_to_the_playground_and_a_longer_word_is_no_prefix(plain):
    assert httpx.get(f"{plain.url}/vision").headers["location"] == "/vision/"
    assert httpx.get(f"{plain.url}/visionhealth", headers={"x-api-key": KEY}).status_code == 404


def test_foveal_chat_trusts_a_private_authority_only_when_told(proxy, folder):
    (folder / "a.png").write_bytes(encoded(noise(1)))
    words = "chat", folder / "a.png", "What?", "--url", proxy, "--api-key", KEY, "--max-tokens", "4"
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(*words)
    told = os.environ | {"SSL_CERT_FILE": str(folder / "authority.pem")}
    assert subprocess.check_output([FOVEAL, *words], env=told).strip()


@needs_chromium
async def test_the_playground_answers_under_a_prefix(proxy):
    async def with_the_key(page):
        await page.set_extra_http_headers({"x-api-key": KEY})

    async with (
        chromium() as browser,
        visiting(browser, f"{proxy}/", with_the_key, ignore_https_errors=True) as page,
    ):
        await expect(page.locator("body")).to_contain_text("vision")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--ssl-keyfile key.pem", "--ssl-keyfile needs its certificate"),
        ("--ssl-certfile cert.pem", "a certificate or a key is missing"),
        ("--ssl-certfile cert.pem --ssl-keyfile foreign.pem", "the key is another certificate's"),
        ("--ssl-certfile absent.pem", "absent.pem: cannot read a file: No such file"),
    ],
)
def test_a_wrong_certificate_is_refused_before_the_model_is_looked_for(folder, flags, said):
    assert said in refusal("serve", "no/such/model", *flags.split(), cwd=folder)


def test_a_revision_is_served_with_and_without_the_hub(site, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in save_text_model(tmp_path / "model").iterdir()}
    publish(site, monkeypatch, files | {"model.safetensors": b"main's"}, {"v1": files})
    code = (
        "from foveal.models.download import EngineConfig as C, with_models_found as find; "
        "print(find(C(model='owner/model', revision='v1')).model)"
    )
    for more in ({}, {"HF_HUB_OFFLINE": "1"}):
        env = hub_at(site.url(""), tmp_path, **more)
        found = Path(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip())
        assert (found / "model.safetensors").read_bytes() == files["model.safetensors"]
    said = refusal(
        "serve", "owner/model", "--revision", "v2", "--port", "0", env=hub_at(site.url(""), tmp_path)
    )
    assert "no branch, tag or commit 'v2'" in said
