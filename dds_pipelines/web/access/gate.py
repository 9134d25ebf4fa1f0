"""What every request passes: the check of its origin, and the login."""

import time
from contextlib import suppress
from urllib.parse import parse_qsl, quote, urlsplit

import psycopg
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import DdsError, InvalidConfig
from dds_pipelines.web.access.credentials import account_of_session, account_of_token
from dds_pipelines.web.access.model import Account
from dds_pipelines.web.toolkit.rendering import error_response, html_response, wants_json
from dds_pipelines.web.toolkit.site import Site

LOGIN = "/dds/login"
READING = ("GET", "HEAD")
# How long an open websocket may outlast its session.
RECHECK_SECONDS = 2.0
_POLICY_VIOLATION = 1008
LARGEST_BODY_BYTES = 2**20


def cookie_name(request: HTTPConnection, purpose: str) -> str:
    """Return the name of the cookie for this purpose and port."""
    # Browsers share cookies among all ports of a host, and each port may be another project.
    return f"dds_{purpose}_{request.url.port or ''}".rstrip("_")


def client_address(request: HTTPConnection) -> str:
    """Return the address that the request came from."""
    return request.client.host if request.client else ""


def configured_url(site: Site) -> str | None:
    """Return `base_url`, or None if it is unset or cannot be read."""
    with suppress(InvalidConfig):
        return (site.project_folder.settings.base_url or "").rstrip("/") or None
    return None


def has_token(request: HTTPConnection) -> bool:
    """Whether the request carries a bearer token."""
    # Other schemes belong to a proxy in front.
    return request.headers.get("authorization", "").lower().startswith("bearer")


def identify(site: Site, request: HTTPConnection) -> Account | None:
    """Return the account whose valid token or session the request carries."""
    if has_token(request):
        secret, look_up = request.headers["authorization"][6:].strip(), account_of_token
    else:
        secret = request.cookies.get(cookie_name(request, "session"), "")
        look_up = account_of_session
    if not secret:
        return None
    with site.connection() as connection:
        return look_up(connection, secret, utc_now())


class SameOrigin:
    """Refuses a change or a websocket that another site's page asks a browser for."""

    def __init__(self, app: ASGIApp, site: Site) -> None:
        self.app, self.site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] != "lifespan" and scope.get("method") not in READING:
            request = HTTPConnection(scope)
            if not self._is_own(request):
                reason = "This came from another site. Behind a proxy, set base_url."
                answer = _refusal(request, 403, reason)
        await answer(scope, receive, send)

    def _is_own(self, request: HTTPConnection) -> bool:
        if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return False
        # Browsers always name the origin of such a request; programs have none.
        origin = request.headers.get("origin")
        if origin is None or origin.partition("://")[2] == request.headers.get("host"):
            return True
        return origin.lower() == (configured_url(self.site) or "").lower() != ""


class LoginGate:
    """Lets through only a valid session or token, as `request.user`."""

    def __init__(self, app: ASGIApp, site: Site) -> None:
        self.app, self.site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        try:
            account = await run_in_threadpool(identify, self.site, request)
        except (DdsError, psycopg.OperationalError):
            reason = "The platform's database does not answer. Try again shortly."
            return await _refusal(request, 503, reason)(scope, receive, send)
        if account is None:
            if _is_form_of_ours(request):
                return await (await _hold_form(Request(scope, receive)))(scope, receive, send)
            return await _ask_for_login(request)(scope, receive, send)
        scope["user"] = account
        if scope["type"] == "websocket":
            return await self._while_logged_in(request, receive, send)
        return await self.app(scope, receive, send)

    async def _while_logged_in(self, request: HTTPConnection, receive: Receive, send: Send) -> None:
        checked, ended = time.monotonic(), False

        async def is_open() -> bool:
            nonlocal checked, ended
            if not ended and time.monotonic() - checked >= RECHECK_SECONDS:
                account = await run_in_threadpool(identify, self.site, request)
                checked = time.monotonic()
                if account is not None:
                    request.scope["user"] = account
                elif not ended:
                    ended = True
                    await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return not ended

        async def checked_receive() -> Message:
            message = await receive()
            if message["type"] == "websocket.receive" and not await is_open():
                return {"type": "websocket.disconnect", "code": _POLICY_VIOLATION}
            return message

        async def checked_send(message: Message) -> None:
            if await is_open():
                await send(message)

        await self.app(request.scope, checked_receive, checked_send)


def local_path(text: str, fallback: str = "/dds/") -> str:
    """Make a redirect's destination safe: it must be a path on this server."""
    is_plain = text.isascii() and text.isprintable() and "\\" not in text
    is_local = is_plain and text.startswith("/") and not text.startswith("//")
    return text if is_local and not urlsplit(text).netloc else fallback


async def read_body(request: Request) -> bytes:
    """Read a request's body, or refuse one that is too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY_BYTES:
            raise HTTPException(413, "A request may hold at most 1 MB.")
    return bytes(body)


def _is_form_of_ours(request: HTTPConnection) -> bool:
    is_page = request.scope["path"].startswith("/dds/") and not wants_json(request)
    return is_page and request.scope.get("method") == "POST" and not has_token(request)


async def _hold_form(request: Request) -> Response:
    """Ask for a login on a page that keeps what the form held, and can send it again."""
    path, body = quote(request.scope["path"], safe="/@"), await read_body(request)
    if path in ("/dds/logout", "/dds/account/password"):
        # Nothing to keep, or passwords, which do not belong in a page.
        return error_response(request, 401, "Your session has ended.")
    fields = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
    return html_response(request, "held_form", 401, path=path, fields=fields)


def _ask_for_login(request: HTTPConnection) -> ASGIApp:
    if request.scope.get("method") in READING and not (wants_json(request) or has_token(request)):
        query = request.scope["query_string"].decode("latin-1")
        wanted = quote(request.scope["path"]) + (f"?{query}" if query else "")
        return RedirectResponse(f"{LOGIN}?next={quote(wanted)}", 303)
    refusal = _refusal(request, 401, "Log in, or send a valid API token.")
    if isinstance(refusal, Response):
        refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


def _refusal(request: HTTPConnection, status: int, reason: str) -> ASGIApp:
    if request.scope["type"] == "websocket":
        return WebSocketClose(_POLICY_VIOLATION)
    return error_response(request, status, reason)
