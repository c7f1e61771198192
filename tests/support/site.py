"""A web server on loopback that records what it is sent."""

import contextlib
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler

from support.model import Server

Seen = namedtuple("Seen", "method path headers body at")


class Site:
    def __init__(self, tls=None):
        self.seen, self._pages = [], {}
        self._server = Server(("127.0.0.1", 0), Handler)
        self._server.site = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def on(self, path, body=b"", status=200, delay=0, **headers):
        self._pages[path] = body.encode() if isinstance(body, str) else body, status, delay, headers

    @property
    def paths(self):
        return [seen.path for seen in self.seen]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        site = self.server.site
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        site.seen.append(Seen(self.command, self.path, self.headers, sent, time.monotonic()))
        body, status, delay, headers = site._pages.get(self.path, (b"ANSWER", 200, 0, {}))
        time.sleep(delay)
        with contextlib.suppress(OSError):  # the client hangs up on what is too long or too slow
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass
