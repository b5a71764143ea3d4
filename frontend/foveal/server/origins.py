"""Keep other sites' pages away from a server that has no key.

A browser sends a page's `text/plain` POST anywhere without asking, and names the page in `Origin`. A page can
also point its own name at 127.0.0.1, and then the name is in `Host`.
"""

import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.errors import RequestError, quoted
from foveal.server.error_shapes import error_response


class RefuseOtherSites:
    def __init__(
        self, app: ASGIApp, origins: Collection[str], hosts: Collection[str], is_loopback: bool
    ) -> None:
        """A server that others can reach does not know its names, so it checks `Host` only if told them."""
        self._app, self._origins, self._hosts = app, origins, {name_in(host) for host in hosts}
        self._checks_host = (is_loopback or bool(hosts)) and "*" not in hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Headers(scope=scope))
        app = error_response(RequestError(problem, status=403), scope["path"]) if problem else self._app
        await app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and self._checks_host and not (is_local(name_in(host)) or name_in(host) in self._hosts):
            return f"the Host header is {quoted(host)}; to answer under that name, give it to --allowed-hosts"
        site = origin.partition("://")[2]
        is_own = bool(site) and (site == host or name_in(site) in self._hosts - {"*"})
        if origin and not (is_own or origin in self._origins or "*" in self._origins):
            return f"the Origin header is {quoted(origin)}; to serve its pages, give it to --allowed-origins"
        return None


def name_in(host: str) -> str:
    """Without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


def is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
