"""What a handler gets: one request, its sender, and the ways to answer it."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, tzinfo
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from starlette.datastructures import URL, FormData
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.project import Project
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.storage.connections import Connection
from dds_pipelines.web.access import audit
from dds_pipelines.web.access.gate import (
    client_address,
    configured_url,
    cookie_name,
    local_path,
)
from dds_pipelines.web.access.model import Account, Refused
from dds_pipelines.web.toolkit.rendering import html_response
from dds_pipelines.web.toolkit.site import Site

_MOST_FIELDS = 20_000


class RequestContext:
    """One request, and what is needed to answer it."""

    def __init__(self, site: Site, request: Request, body: bytes, resources: ExitStack) -> None:
        self.site, self.request, self.body, self._resources = site, request, body, resources
        self.query = request.query_params
        self.now = utc_now()

    @property
    def account(self) -> Account:
        account: Account = self.request.user
        return account

    @property
    def is_post(self) -> bool:
        return self.request.method == "POST"

    @cached_property
    def project(self) -> Project:
        return self.site.project

    @cached_property
    def connection(self) -> Connection:
        return self._resources.enter_context(self.site.connection())

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.connection)

    @cached_property
    def zone(self) -> tzinfo:
        with suppress(InvalidConfig):
            return self.site.project_folder.zone
        return UTC

    @cached_property
    def form(self) -> FormData:
        try:
            text = self.body.decode()
            fields = parse_qsl(text, keep_blank_values=True, max_num_fields=_MOST_FIELDS)
        except ValueError:
            raise UsageError("This is not a form that a page of ours has sent.") from None
        return FormData([*fields])

    def field(self, name: str) -> str:
        return str(self.form.get(name, "")).replace("\r\n", "\n").strip()

    def fields(self, name: str) -> list[str]:
        return [str(value) for value in self.form.getlist(name)]

    def number(self, name: str, default: int = 0) -> int:
        """A whole number from the query string."""
        text = self.query.get(name) or str(default)
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise UsageError(f'"{name}" must be a whole number.')
        return int(text)

    def audit(self, action: str, subject: str, detail: str = "", actor: str = "") -> None:
        address = client_address(self.request)
        audit.record(self.connection, actor or self.account.email, address, action, subject, detail)

    @contextmanager
    def auditing_refusal(self, action: str, subject: str) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self.audit(f"{action} refused", subject, str(refusal))
            raise

    def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        notice = unquote(self.cookie("notice"))
        values = {"zone": self.zone, "notice": notice} | values
        response = html_response(self.request, template, status, **values)
        if notice:
            self.set_cookie(response, "notice", "", seconds=0)
        if "x-live-update" not in self.request.headers:
            self.set_cookie(response, "view", secrets.token_urlsafe(16), seconds=None)
        return response

    def reveal(self, url: str, secret: str) -> Response:
        """Redirect to a page that shows a new password or token, so that a reload makes none."""
        key = secrets.token_urlsafe(12)
        self.site.secrets.get_or_add((self.cookie("session"), key), lambda: secret)
        return self.redirect(str(URL(url).include_query_params(secret=key)))

    @property
    def revealed(self) -> str | None:
        """The secret that this session was redirected here to see, for a few minutes."""
        return self.site.secrets.get((self.cookie("session"), self.query.get("secret")))

    def redirect(self, url: str, notice: str = "") -> Response:
        response = RedirectResponse(url, 303)
        if notice:
            self.set_cookie(response, "notice", quote(notice[:400], errors="replace"), seconds=30)
        return response

    def back(self, fallback: str, notice: str = "") -> Response:
        """Redirect to the page that held the button."""
        return self.redirect(local_path(self.field("back"), fallback), notice)

    def cookie(self, purpose: str) -> str:
        return self.request.cookies.get(cookie_name(self.request, purpose), "")

    def set_cookie(self, response: Response, purpose: str, value: str, seconds: int | None) -> None:
        # A proxy that ends TLS may not say so, but then base_url does.
        through_proxy = configured_url(self.site) == f"https://{self.request.url.netloc}"
        secure = through_proxy or self.request.url.scheme == "https"
        name = cookie_name(self.request, purpose)
        response.set_cookie(name, value, seconds, secure=secure, httponly=True, samesite="lax")
