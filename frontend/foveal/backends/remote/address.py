"""Read the values of `--backend`. Nothing here needs gRPC."""

import re
from collections.abc import Sequence

from msgspec import Struct

from foveal.errors import StartError, quoted

KINDS = ("vllm", "sglang", "trtllm")
_URL = re.compile(rf"({'|'.join(KINDS)})://([\w.-]+|\[[0-9a-f:.]+\]):(\d{{1,5}})/?", re.ASCII)


class Address(Struct, frozen=True):
    kind: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.kind}://{self.host}:{self.port}"


def read_addresses(urls: Sequence[str]) -> list[Address]:
    """Parse the URLs. Raises `StartError`."""
    addresses: dict[tuple[str, int], Address] = {}
    for url in urls:
        found = _URL.fullmatch(url.lower())
        if not (found and 0 < int(found[3]) < 2**16):
            forms = ", ".join(f"{kind}://HOST:PORT" for kind in KINDS)
            raise StartError(f"--backend is {quoted(url)}, but must be one of {forms}")
        address = Address(found[1], found[2], int(found[3]))
        if (address.host, address.port) in addresses:
            raise StartError(f"--backend names {address.host}:{address.port} twice")
        addresses[address.host, address.port] = address
    return list(addresses.values())
