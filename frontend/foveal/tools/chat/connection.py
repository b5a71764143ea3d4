"""Connect over HTTP to a running server, or else to one that is started inside this process."""

import contextlib
import os
import ssl
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from foveal.errors import ChatError, quoted

_PROBE_SECONDS = 2
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    http: httpx.Client
    model: str
    served: list[str]  # every name that the server has


@contextlib.contextmanager
def connect(url: str, key: str | None, model: str | None) -> Iterator[Connection]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {b"authorization": b"Bearer " + os.fsencode(key)} if key else {}
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    with contextlib.ExitStack() as stack:
        try:
            trusted = ssl.create_default_context()  # the system's authorities, or $SSL_CERT_FILE
            http = stack.enter_context(
                httpx.Client(base_url=base, headers=headers, timeout=timeout, verify=trusted, trust_env=False)
            )
            if (reply := http.get("/v1/models", timeout=_CONNECT_SECONDS)).status_code == 401:
                wanted = "does not know this API key" if key else "needs an API key"
                raise ChatError(f"the server at {base} {wanted}; give --api-key, or set FOVEAL_API_KEY")
            served = [card["id"] for card in reply.raise_for_status().json()["data"]]
            connection = Connection(http, model or served[0], served)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            problem = str(error).partition("\n")[0] or type(error).__name__
            cause = f"cannot use the server at {quoted(base, 200)}: {problem}"
            raise ChatError(f"{cause}; start it, or leave out --url to load the model here") from error
        yield connection


@contextlib.contextmanager
def find_or_start(
    port: int, key: str | None, model: str | None, settings: dict[str, Any]
) -> Iterator[Connection]:
    """Use the Foveal server on a local `port` if it serves `model`, or start one with `LLM`'s `settings`."""
    if _is_foveal(url := f"http://127.0.0.1:{port}"):
        with connect(url, key, model) as running:
            if running.model in running.served:
                yield running
                return
    from foveal.tools.chat.embedded import embedded_server  # slow, so only when it is needed

    print(f"Loading {settings['model']}. With `foveal serve` running, this starts at once.", file=sys.stderr)
    with embedded_server(settings) as (url, new_key), connect(url, new_key, None) as started:
        yield started


def _is_foveal(url: str) -> bool:
    """Check that the server is Foveal, so that another program on the port gets no key and no file."""
    try:
        health = httpx.get(f"{url}/health", timeout=_PROBE_SECONDS, trust_env=False).json()
        return isinstance(health["engines"], list)
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return False
