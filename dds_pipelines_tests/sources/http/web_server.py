"""A real local HTTP server whose answers a test scripts."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest


@dataclass
class Request:
    target: str
    path: str
    query: dict
    headers: object
    form: dict
    body: str


@dataclass
class Reply:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    missing_bytes: int = 0  # promised by Content-Length, and never sent


def to_json(value):
    """Decimals become JSON numbers, digit for digit."""

    def mark(item):
        return f"<<{item}>>" if isinstance(item, Decimal) else str(item)

    return re.sub(r'"<<(.*?)>>"', r"\1", json.dumps(value, default=mark)).encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        parts = urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        query = dict(parse_qsl(parts.query))
        request = Request(
            self.path, unquote(parts.path), query, self.headers, dict(parse_qsl(form)), form
        )
        self.server.requests.append(request)
        reply = self.server.answer(request)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        body = reply.body if isinstance(reply.body, bytes) else to_json(reply.body)
        self.close_connection = reply.missing_bytes > 0
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(body), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) - reply.missing_bytes])

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    """`serve(answer)` starts a server; `answer(request)` gives a Reply or just its body."""
    servers = []

    def start(answer, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answer, server.requests = answer, []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
