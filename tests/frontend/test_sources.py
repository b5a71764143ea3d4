"""From a URL to bytes. Every connection here goes to a server that the test started on loopback."""

import asyncio
import base64
import gzip
import os
import socket
import ssl
from ipaddress import ip_address
from urllib.parse import quote

import pytest
import trustme

from foveal.errors import StartError
from foveal.media.config import MediaConfig
from foveal.media.item import MediaError
from foveal.media.sources import data_urls, fetch
from foveal.media.sources import reader as sources
from foveal.media.sources.fetch import is_public
from foveal.runtime.admission import Admission
from foveal_shared.fairness import FairThreads
from tests.support.pictures import encoded, noise
from tests.support.sites import Site, hang, redirect

DATA = encoded(noise(0))
BASE64 = base64.b64encode(DATA).decode()
LOCAL = {"allowed_media_domains": ["127.0.0.1"]}


async def read(url, modality="image", **settings):
    reader = sources.SourceReader(MediaConfig(**settings), Admission(), FairThreads(2, "request"))
    return (await reader.read(url, modality, b"", asyncio.Semaphore(), None)).content


@pytest.fixture
def tight(monkeypatch):
    monkeypatch.setitem(sources.READ_LIMITS, "image", fetch.ReadLimit(2**20, 1))
    monkeypatch.setattr(fetch, "SILENCE_SECONDS", 0.4)


@pytest.mark.parametrize(
    "url",
    [
        " DATA:image/PNG;charset=utf-8;BASE64," + BASE64,
        "data:;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png," + quote(DATA),
        "data:base64," + BASE64,
    ],
    ids=["capitals", "wrapped", "url-safe", "escaped", "no base64", "no type"],
)
@pytest.mark.parametrize("chunk", [4, 12, 76, 2**18])
async def test_every_spelling_of_a_data_url_gives_the_same_bytes(url, chunk, monkeypatch):
    monkeypatch.setattr(data_urls, "_CHUNK", chunk)
    assert (await read(url)).data == DATA


@pytest.mark.parametrize("tail", ["A", "AA==AAAA", "\n====AAAA", "A!AA"])
async def test_bad_base64_in_a_later_chunk_is_refused(tail):
    with pytest.raises(MediaError, match="not valid base64"):
        await read("data:;base64," + "A" * 2**19 + tail)


async def test_a_huge_url_is_refused_before_it_is_parsed():
    with pytest.raises(MediaError, match="at most 65536 characters"):
        await read("file:///" + "a" * 2**16)


@pytest.mark.parametrize(
    ("url", "count"),
    [
        (f"data:video/jpeg;base64,{BASE64}", 1),
        (f"DATA:Video/JPEG;base64,{BASE64},\n{BASE64},", 2),
        (f"data:video/png;base64,{BASE64},{BASE64},{BASE64}", 3),
    ],
    ids=["one", "untidy", "another type"],
)
async def test_a_list_of_frames_is_split(url, count):
    assert [frame.data for frame in (await read(url, "video")).frames] == [DATA] * count


async def test_redirects_credentials_and_gzip_are_followed(site):
    def private(handler):
        allowed = handler.headers["authorization"] == "Basic " + base64.b64encode(b"me:secret").decode()
        handler.answer(gzip.compress(DATA), 200 if allowed else 401, {"content-encoding": "gzip"})

    site.url("/a%20b.png?size=2", private)
    url = site.url("/start", redirect("a b.png?size=2"), host="me:secret@127.0.0.1")
    assert (await read(url.replace("http", "HTTP"), **LOCAL)).data == DATA


def drip(handler):
    handler.answer(b"", headers={})
    while not handler.server.closing.wait(0.05):
        handler.wfile.write(b".")


def flood(handler):
    handler.answer(b"", headers={})
    while not handler.server.closing.is_set():
        handler.wfile.write(bytes(2**16))


def with_headers(body, **headers):
    return lambda handler: handler.answer(body, headers={f"content-{k}": v for k, v in headers.items()})


PAGES = {
    "absent": (None, "its server answered 404"),
    "silent": (hang, "silent for 0.4 s"),
    "slow": (drip, "took more than 1 s"),
    "looping": (redirect("/page"), "redirects more than 10 times"),
    "redirected to a file": (redirect("file:///picture.png"), "is not an http or https URL"),
    "redirected to no URL": (redirect("http://[::"), "cannot be read"),
    "endless": (flood, "above the limit of 1 MiB"),
    "declared too large": (with_headers(b"", length=2**40), "above the limit of 1 MiB"),
    "too large unpacked": (with_headers(gzip.compress(bytes(2**21)), encoding="gzip"), "above the limit"),
    "packed twice": (with_headers(b"", encoding="gzip, gzip"), "in the encoding"),
    "cut off": (with_headers(b"ab", length=9), "without sending complete message body"),
}


@pytest.mark.usefixtures("tight")
@pytest.mark.parametrize("name", PAGES)
async def test_a_url_that_fails_is_named_with_the_cause(site, name):
    page, cause = PAGES[name]
    with pytest.raises(MediaError, match=cause) as caught:
        await read(site.url("/page", page), **LOCAL)
    assert site.url("/page") in str(caught.value)


@pytest.mark.parametrize(
    "url", ["http://", "http://127.0.0.1:99999/", "http://127.0.0.1:x/", "https:\0", "ftp://a"]
)
async def test_a_malformed_url_is_refused(url):
    with pytest.raises(MediaError, match=r"cannot be read from|must be a data URL or"):
        await read(url, **LOCAL)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_in_every_spelling(site, host):
    with pytest.raises(MediaError, match="--allowed-media-domains must name"):
        await read(site.url("/a", DATA, host))
    assert not site.hits


async def test_with_a_list_only_its_hosts_are_fetched_on_every_hop(site):
    other = site.url("/a", DATA, "localhost")
    for url in (other, site.url("/hop", redirect(other))):
        with pytest.raises(MediaError, match="'localhost' is not among --allowed-media-domains"):
            await read(url, **LOCAL)
    assert site.hits == {"/hop": 1}
    assert (await read(other, allowed_media_domains=["LocalHost."])).data == DATA


async def test_a_redirect_from_a_public_host_to_a_private_one_is_refused(site, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr("foveal.media.sources.fetch.is_public", lambda address: next(verdicts))
    with pytest.raises(MediaError, match="--allowed-media-domains must name"):
        await read(site.url("/hop", redirect(site.url("/a", DATA))))
    assert site.hits == {"/hop": 1}


async def test_https_connects_to_the_address_that_was_checked_and_verifies_the_name(monkeypatch):
    authority, tls, trust = (
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.create_default_context(),
    )
    authority.issue_cert("photos.test").configure_cert(tls)
    authority.configure_trust(trust)
    names, lookup = [], socket.getaddrinfo
    monkeypatch.setattr(fetch, "_trust", lambda: trust)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *rest: names.append(name) or lookup("127.0.0.1", *rest)
    )
    allowed = {"allowed_media_domains": ["photos.test", "other.test"]}
    with Site(tls) as site:
        url = site.url("/a", lambda handler: handler.answer(handler.headers["host"].encode()), "photos.test")
        assert (await read(url, **allowed)).data == f"photos.test:{site.server_port}".encode()
        assert names == [b"photos.test"]
        with pytest.raises(MediaError, match="certificate"):
            await read(site.url("/a", host="other.test"), **allowed)


def test_which_addresses_are_public():
    """A pure function: nothing is contacted."""
    inner = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "169.254.0.1", "172.16.0.1", "192.168.1.1", "224.0.0.1"]
    inner += ["::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff0e::1"]
    inner += ["::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]
    outer = ["11.1.2.3", "2a00::1", "::ffff:11.1.2.3", "64:ff9b::11.1.2.3"]
    assert [text for text in inner + outer if is_public(ip_address(text))] == outer


@pytest.fixture
def folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (sibling := tmp_path / "media-private").mkdir()
    (allowed / "é #1.png").write_bytes(DATA)
    (sibling / "a.png").write_bytes(DATA)
    (allowed / "link.png").symlink_to(sibling / "a.png")
    (allowed / "large.png").write_bytes(bytes(2**20 + 1))
    os.mkfifo(allowed / "pipe")
    return allowed


async def test_a_file_url_needs_its_folder_to_be_allowed(folder):
    url = (folder / "é #1.png").as_uri()
    for spelling in (url, url.replace("file://", "FILE://localhost"), url.replace("file://", "file:")):
        assert (await read(spelling, allowed_local_media_path=str(folder))).data == DATA
    with pytest.raises(MediaError, match="need --allowed-local-media-path"):
        await read(url)


@pytest.mark.usefixtures("tight")
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/../media-private/a.png", "is outside"),
        ("/%2e%2e/media-private/a.png", "is outside"),
        ("-private/a.png", "is outside"),
        ("-private/absent.png", "is outside"),
        ("/link.png", "is outside"),
        ("/absent.png", "No such file"),
        ("/", "Is a directory"),
        ("/pipe", "not a regular file"),
        ("/large.png", "above the limit"),
        ("/a%00", "null"),
    ],
)
async def test_a_file_url_that_cannot_be_used_is_refused(folder, path, cause):
    with pytest.raises(MediaError, match=cause):
        await read(folder.as_uri() + path, allowed_local_media_path=str(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_media_domains": [host]}
        for host in ("https://a.test", "*.a.test", "a.test:80", "a.test,b.test")
    ]
    + [{"allowed_local_media_path": "no such folder"}],
    ids=str,
)
def test_a_rule_that_could_never_match_stops_the_start(settings):
    with pytest.raises(StartError, match=next(iter(settings))):
        sources.SourceReader(MediaConfig(**settings), Admission(), FairThreads(2, "request"))
