"""Fetch an `http(s):` URL within a timeout and a size limit. Every redirect must go to an allowed host."""

import asyncio
import functools
import io
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

import httpx

from foveal.errors import RequestError, StartError, quoted
from foveal.media.item import MediaError
from foveal.runtime.admission import MIB, Reservation

_NAT64 = IPv6Network("64:ff9b::/96")
_UNICAST = IPv6Network("2000::/3")
SILENCE_SECONDS = 10
_MAX_REDIRECTS = 10
_HEADERS = {"user-agent": "foveal", "accept-encoding": "identity"}


class ReadLimit(NamedTuple):
    bytes: int
    seconds: float

    def check(self, size: int) -> None:
        if size > self.bytes:
            raise MediaError(f"it is above the limit of {self.bytes / MIB:g} MiB")


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """Whether an address is on the internet. An IPv6 address that wraps an IPv4 one counts as that."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    if inner := address.ipv4_mapped or address.sixtofour or translated:
        return is_public(inner)
    return address.is_global and address in _UNICAST


class HostRules:
    """Without a list, any public address is allowed. With one, only its hosts are, at any address."""

    def __init__(self, allowed: Iterable[str] | None) -> None:
        self._allowed = None if allowed is None else frozenset(map(_read_host, allowed))

    async def addresses(self, url: httpx.URL) -> list[str]:
        """Resolve and check a URL's host. Connect to these: a second look-up might give other addresses."""
        host = quoted(url.host)
        if self._allowed is not None and _name(url) not in self._allowed:
            raise MediaError(f"the host {host} is not among --allowed-media-domains")
        try:
            found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise MediaError(f"the host {host} was not found") from error
        addresses = sorted(dict.fromkeys(ip_address(entry[4][0]) for entry in found), key=lambda a: a.version)
        if self._allowed is None and not all(map(is_public, addresses)):
            raise MediaError(
                f"the host {host} is a loopback, private or link-local one, "
                "which --allowed-media-domains must name"
            )
        return [str(address) for address in addresses]


def _name(url: httpx.URL) -> bytes:
    return url.raw_host.lower().rstrip(b".")


def _read_host(host: str) -> bytes:
    try:
        if host and set(host).isdisjoint("/*@, "):
            return _name(httpx.URL(scheme="http", host=host))
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise StartError(f"allowed_media_domains takes bare hosts such as example.com, but has {quoted(host)}")


async def fetch(address: str, rules: HostRules, limit: ReadLimit, reservation: Reservation) -> bytes:
    """Raises a `MediaError` with only the cause, to which the caller adds the URL."""
    try:
        async with asyncio.timeout(limit.seconds):
            url = httpx.URL(address)
            for _ in range(_MAX_REDIRECTS + 1):
                found = await _visit(url, rules, limit, reservation)
                if isinstance(found, bytes):
                    return found
                url = url.join(found)
    except TimeoutError:
        raise MediaError(f"it took more than {limit.seconds:g} s") from None
    except httpx.TimeoutException:
        raise MediaError(f"its server was silent for {SILENCE_SECONDS:g} s") from None
    except (MediaError, RequestError):
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise MediaError(str(error)[:200] or "the connection failed") from error
    raise MediaError(f"it redirects more than {_MAX_REDIRECTS} times")


async def _visit(url: httpx.URL, rules: HostRules, limit: ReadLimit, reservation: Reservation) -> bytes | str:
    """Make one request, and return its body or the location that it redirects to."""
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise MediaError(f"{quoted(str(url))} is not an http or https URL with a host and a valid port")
    *others, last = await rules.addresses(url)
    for address in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await _get(url, address, limit, reservation)
    return await _get(url, last, limit, reservation)


async def _get(url: httpx.URL, address: str, limit: ReadLimit, reservation: Reservation) -> bytes | str:
    # A client of its own shares no cookie or connection. A proxy would look the name up again.
    async with (
        httpx.AsyncClient(verify=_trust(), trust_env=False, timeout=SILENCE_SECONDS) as client,
        client.stream(
            "GET",
            url.copy_with(host=address),
            headers=_HEADERS | {"host": url.netloc.decode()},
            extensions={"sni_hostname": url.raw_host.decode()},
        ) as response,
    ):
        if response.has_redirect_location:
            return str(response.headers["location"])
        if not response.is_success:
            raise MediaError(f"its server answered {response.status_code}")
        # One chunk of gzip grows a thousandfold at most. Other and stacked encodings have no such bound.
        encoding = response.headers.get("content-encoding", "").lower()
        if "," in encoding or encoding in ("br", "zstd"):
            raise MediaError(f"its server sent it in the encoding {quoted(encoding)}")
        declared = int(response.headers.get("content-length", 0))
        limit.check(declared)
        reservation.expect(declared)
        body = io.BytesIO()
        async for chunk in response.aiter_bytes():
            limit.check(body.tell() + len(chunk))
            reservation.hold(len(chunk))
            body.write(chunk)
        return body.getvalue()


@functools.cache
def _trust() -> ssl.SSLContext:
    return httpx.create_ssl_context()
