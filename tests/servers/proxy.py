"""A proxy that makes a real server misbehave."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Exchange:
    def __init__(self, target, path, body, headers):
        self.target, self.path, self.body, self.headers = target, path, body, headers

    def forward(self):
        """The real server's status and text."""
        data = None if self.body is None else json.dumps(self.body).encode()
        try:
            with _DIRECT.open(urllib.request.Request(self.target + self.path, data), timeout=600) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def edited(self, change):
        status, text = self.forward()
        if status == 200 and not self.body.get("stream"):
            change(values := json.loads(text))
            text = json.dumps(values)
        return status, text


@contextlib.contextmanager
def proxy(target, handle=Exchange.forward):
    """`handle` takes an `Exchange`, and gives a status, a text, and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text, *headers = handle(Exchange(target, self.path, json.loads(content or "null"), self.headers))
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in dict(*headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def only_openai(*routes, change=lambda body: None):
    """Hides all but these routes of OpenAI's API, and changes each request's body."""

    def handle(exchange):
        if exchange.path not in ("/v1/models", *routes):
            return 404, "{}"
        if exchange.body:
            change(exchange.body)
        return exchange.forward()

    return handle
