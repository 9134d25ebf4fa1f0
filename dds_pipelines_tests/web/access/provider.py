"""A small OpenID Connect provider on a local port. It logs in whoever `user` is."""

import base64
import hashlib
import json
import secrets
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

CLIENT, SECRET = "dds", "a secret: with+signs"


def new_key():
    return ECKey.generate_key("P-256", {"kid": "one"})


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.published_key = self.signing_key = new_key()
        self.user, self.only_in_userinfo, self.grants = {}, {}, {}

    def metadata(self):
        paths = {
            "authorization_endpoint": "authorize",
            "token_endpoint": "token",
            "userinfo_endpoint": "userinfo",
            "jwks_uri": "keys",
        }
        return {"issuer": self.issuer} | {k: f"{self.issuer}/{v}" for k, v in paths.items()}

    def redeem(self, form, authorization):
        login = base64.b64decode(authorization.removeprefix("Basic ")).decode().split(":")
        grant = self.grants.pop(form["code"], None)
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        if (
            grant is None
            or list(map(unquote_plus, login)) != [CLIENT, SECRET]
            or grant["redirect_uri"] != form["redirect_uri"]
            or grant["code_challenge"] != base64.urlsafe_b64encode(digest).decode().rstrip("=")
        ):
            return None
        now = int(time.time())
        claims = {"iss": self.issuer, "aud": CLIENT, "iat": now, "exp": now + 60}
        claims |= {"nonce": grant["nonce"]} | self.user
        token = jwt.encode({"alg": "ES256", "kid": "one"}, claims, self.signing_key)
        return {"access_token": "access", "token_type": "Bearer", "id_token": token}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, provider = urlsplit(self.path), self.server
        if url.path == "/authorize":
            grant, code = dict(parse_qsl(url.query)), secrets.token_hex()
            provider.grants[code] = grant
            back = urlencode({"code": code, "state": grant["state"]})
            self.send_response(302)
            self.send_header("Location", f"{grant['redirect_uri']}?{back}")
            return self.end_headers()
        documents = {
            "/.well-known/openid-configuration": provider.metadata(),
            "/keys": KeySet([provider.published_key]).as_dict(private=False),
            "/userinfo": provider.user | provider.only_in_userinfo,
        }
        return self.answer(documents.get(url.path))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.answer(self.server.redeem(form, self.headers["Authorization"]))

    def answer(self, document):
        self.send_response(200 if document else 400)
        self.end_headers()
        self.wfile.write(json.dumps(document or {"error": "invalid_grant"}).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def running_provider():
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01], daemon=True).start()
        yield provider
        provider.shutdown()
