"""A stand-in for the Hugging Face hub, with one repository."""

import hashlib
import json
import os
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

COMMIT = "a" * 40


def hub_at(url, home, **more):
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    kept = {name: value for name, value in kept.items() if not name.startswith("HF_")}
    return kept | {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | more


def publish(site, monkeypatch, main, tags=None, **described):
    """Serve the files of `main` and of each tag, by name. Returns the set of those that were downloaded."""
    commits = {"main": COMMIT} | {tag: hashlib.sha1(tag.encode()).hexdigest() for tag in tags or {}}
    trees = {commits[name]: files for name, files in {"main": main, **(tags or {})}.items()}
    fetched = set()

    def answer(handler):
        path = unquote(handler.path.partition("?")[0])
        asked = re.search(r"/(?:resolve|tree|revision)/([^/]+)", path)
        commit = commits.get(asked[1], asked[1]) if asked else COMMIT
        if (files := trees.get(commit)) is None:
            return handler.answer(b"", 404, {"x-error-code": "RevisionNotFound", "content-length": 0})
        listed = [
            {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
        ]
        model = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        body = json.dumps(listed if "/tree/" in path else model | described).encode()
        if name := path.partition("/resolve/")[2].partition("/")[2]:
            if name not in files:
                headers = {"x-error-code": "EntryNotFound", "x-repo-commit": commit, "content-length": 0}
                return handler.answer(b"", 404, headers)
            body = files[name]
            fetched.update([name] * (handler.command == "GET"))
        headers = {
            "x-repo-commit": commit,
            "etag": hashlib.sha1(body).hexdigest(),
            "content-length": len(body),
        }
        return handler.answer(body * (handler.command == "GET"), 200, headers)

    monkeypatch.setattr(BaseHTTPRequestHandler, "do_HEAD", answer, raising=False)
    monkeypatch.setattr(site.RequestHandlerClass, "do_GET", answer)
    return fetched
