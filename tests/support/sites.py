"""A web server on loopback, for media URLs."""

import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    """Serves pages. A page is bytes, or a function that takes the handler and writes the reply."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.pages, self.hits, self.closing = {}, Counter(), threading.Event()
        self._scheme = "https" if tls else "http"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def url(self, path, page=None, host="127.0.0.1"):
        if page is not None:
            self.pages[path] = page
        return f"{self._scheme}://{host}:{self.server_port}{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits[self.path] += 1
        page = self.server.pages.get(self.path)
        with suppress(ConnectionError):
            if callable(page):
                page(self)
            else:
                self.answer(page or b"", 404 if page is None else 200)

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} if headers is None else headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def redirect(location):
    return lambda handler: handler.answer(b"", 302, {"location": location})


def hang(handler):
    handler.server.closing.wait()


def held(gate, body):
    """A page that answers once `gate`, an event or a barrier, opens."""

    def page(handler):
        gate.wait(20)
        handler.answer(body)

    return page
