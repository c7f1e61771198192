"""A notification service on loopback, which keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Channel:
    def __init__(self):
        self.posts, self.status, self.hold = [], 200, None
        self._arrived = arrived = threading.Condition()
        channel = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with arrived:
                    channel.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                    arrived.notify_all()
                if channel.hold:
                    channel.hold.wait(60)
                self.send_response(channel.status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # the sender may have given up
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"json://{self.address}/private-path"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        if self.hold:
            self.hold.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def texts(self):
        return [post["message"] for post in self.posts]

    def wait_for(self, count):
        with self._arrived:
            assert self._arrived.wait_for(lambda: len(self.posts) >= count, 30), self.posts
