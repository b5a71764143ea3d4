"""A stand-in for the Hugging Face hub, with one repository."""

import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

COMMIT = "a" * 40


def hub_at(url, home, **more):
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    kept = {name: value for name, value in kept.items() if not name.startswith("HF_")}
    return kept | {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | more


def publish(site, monkeypatch, files, **described):
    """Serve the files, by name. Returns the set of those that have been downloaded."""
    fetched = set()

    def answer(handler):
        path = unquote(handler.path.partition("?")[0])
        listed = [
            {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
        ]
        model = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        body = json.dumps(listed if "/tree/" in path else model | described).encode()
        if name := path.partition("/resolve/")[2].partition("/")[2]:
            if name not in files:
                headers = {"x-error-code": "EntryNotFound", "x-repo-commit": COMMIT, "content-length": 0}
                return handler.answer(b"", 404, headers)
            body = files[name]
            fetched.update([name] * (handler.command == "GET"))
        headers = {
            "x-repo-commit": COMMIT,
            "etag": hashlib.sha1(body).hexdigest(),
            "content-length": len(body),
        }
        return handler.answer(body * (handler.command == "GET"), 200, headers)

    monkeypatch.setattr(BaseHTTPRequestHandler, "do_HEAD", answer, raising=False)
    monkeypatch.setattr(site.RequestHandlerClass, "do_GET", answer)
    return fetched
