"""The playground at `/`: static files that call the server's own routes."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in sorted(_FOLDER.iterdir())
    if file.suffix in _TYPES
}
# The browser refuses any request to another host, any inline script, and any string assigned as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or the browser would look up the host of each link in an answer
    "cache-control": "no-cache",
}

PATHS = tuple(_FILES)


def routes() -> list[Route]:
    """Return a route for each file. They are read now, so that an upgrade cannot mix two versions."""
    return [
        Route(path, Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix]), methods=["GET"])
        for path, file in _FILES.items()
    ]
