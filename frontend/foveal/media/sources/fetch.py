"""Fetch an `http(s):` URL within a deadline and a size, holding each hop to the host rules."""

import asyncio
import functools
import io
import ssl
from contextlib import suppress
from typing import NamedTuple

import httpx

from foveal.errors import RequestError, quoted
from foveal.media.item import MediaError
from foveal.media.sources.hosts import HostRules
from foveal.runtime.admission import MIB, Reservation

SILENCE_SECONDS = 10
_MAX_REDIRECTS = 10
_HEADERS = {"user-agent": "foveal", "accept-encoding": "identity"}


class Allowance(NamedTuple):
    bytes: int
    seconds: float

    def check(self, size: int) -> None:
        if size > self.bytes:
            raise MediaError(f"it is above the limit of {self.bytes / MIB:g} MiB")


async def fetch(address: str, rules: HostRules, allowance: Allowance, reservation: Reservation) -> bytes:
    """The error gives the cause alone, and the caller names the URL."""
    try:
        async with asyncio.timeout(allowance.seconds):
            url = httpx.URL(address)
            for _ in range(_MAX_REDIRECTS + 1):
                found = await _visit(url, rules, allowance, reservation)
                if isinstance(found, bytes):
                    return found
                url = url.join(found)
    except TimeoutError:
        raise MediaError(f"it took more than {allowance.seconds:g} s") from None
    except httpx.TimeoutException:
        raise MediaError(f"its server was silent for {SILENCE_SECONDS:g} s") from None
    except (MediaError, RequestError):
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise MediaError(str(error)[:200] or "the connection failed") from error
    raise MediaError(f"it redirects more than {_MAX_REDIRECTS} times")


async def _visit(
    url: httpx.URL, rules: HostRules, allowance: Allowance, reservation: Reservation
) -> bytes | str:
    """The body, or the place that it redirects to."""
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise MediaError(f"{quoted(str(url))} is not an http or https URL with a host and a valid port")
    *others, last = await rules.addresses(url)
    for address in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await _get(url, address, allowance, reservation)
    return await _get(url, last, allowance, reservation)


async def _get(url: httpx.URL, address: str, allowance: Allowance, reservation: Reservation) -> bytes | str:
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
        # One piece of gzip grows a thousandfold at most. Other and stacked encodings have no such bound.
        encoding = response.headers.get("content-encoding", "").lower()
        if "," in encoding or encoding in ("br", "zstd"):
            raise MediaError(f"its server sent it in the encoding {quoted(encoding)}")
        declared = int(response.headers.get("content-length", 0))
        allowance.check(declared)
        reservation.expect(declared)
        body = io.BytesIO()
        async for piece in response.aiter_bytes():
            allowance.check(body.tell() + len(piece))
            reservation.hold(len(piece))
            body.write(piece)
        return body.getvalue()


@functools.cache
def _trust() -> ssl.SSLContext:
    return httpx.create_ssl_context()
