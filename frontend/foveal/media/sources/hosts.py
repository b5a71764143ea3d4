"""Which hosts a media URL may name, and at which addresses."""

import asyncio
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import httpx

from foveal.errors import StartError, quoted
from foveal.media.item import MediaError

_NAT64 = IPv6Network("64:ff9b::/96")
_UNICAST = IPv6Network("2000::/3")


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that wraps an IPv4 one is judged as that one."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    if inner := address.ipv4_mapped or address.sixtofour or translated:
        return is_public(inner)
    return address.is_global and address in _UNICAST


class HostRules:
    """With no list, any public address. With one, its hosts alone, wherever they are."""

    def __init__(self, allowed: Iterable[str] | None) -> None:
        self._allowed = None if allowed is None else frozenset(map(_read_host, allowed))

    async def addresses(self, url: httpx.URL) -> list[str]:
        """Connect to these and never to the name, which a second lookup could send elsewhere."""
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
