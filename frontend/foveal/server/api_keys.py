"""`--api-key`: every path needs a key, unless it is named as open."""

import os
from collections.abc import Iterator, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.errors import Unauthorized
from foveal.server.error_shapes import error_response
from foveal.server.exchange import OWNER
from foveal_shared.keys import digest


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Sequence[str]) -> None:
        self._app, self._open_paths = app, open_paths
        # Hashes are compared, so the time that a comparison takes says nothing about a key.
        self._owners = {digest(os.fsencode(key)) for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self._owners and scope["path"] not in self._open_paths:
            given = [digest(key) for key in _keys_in(scope)]
            scope[OWNER] = next((owner for owner in given if owner in self._owners), None)
            if scope[OWNER] is None:
                problem = "the API key is not one of this server's" if given else "an API key is required"
                app = error_response(
                    Unauthorized(f"{problem}; send `Authorization: Bearer KEY`"), scope["path"]
                )
        await app(scope, receive, send)


def _keys_in(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
