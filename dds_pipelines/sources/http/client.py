"""GET requests to one origin, with login, redirects and back-off."""

import logging
import random
import re
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from itertools import count, islice
from json import loads
from pathlib import Path
from urllib.parse import quote, urlencode

import httpx

from dds_pipelines import __version__
from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.core.secrets import redact, remember_secret
from dds_pipelines.sources.http.spec import BasicLogin, BearerLogin, OAuth2Login, Server, is_local

log = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)  # it would log each address with its query

_PASSING = {408, 429, 500, 502, 503, 504}
_MAX_REDIRECTS = 10
_LONGEST_BACKOFF_SECONDS = 60.0


class ErrorStatus(Unreachable):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int, shows_data: bool) -> None:
        super().__init__(message)
        # A server's own text may quote a record or a key.
        self.status, self.shows_data = status, shows_data

    def reworded(self, message: str) -> Unreachable:
        error = Unreachable(message)
        error.shows_data = self.shows_data
        return error


class Api:
    """A client for one HTTP API. Threads may share it."""

    def __init__(
        self,
        server: Server,
        folder: Path,
        headers: Mapping[str, str] | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """`folder` is where a relative `ca_file` starts."""
        self.server, self.check_cancelled = server, check_cancelled
        self._base = httpx.URL(server.url.rstrip("/") + "/")
        self._headers = httpx.Headers({"Accept": "application/json"})
        self._headers.update(headers)
        self._headers.update({k: v.get_secret_value().strip() for k, v in server.headers.items()})
        urls = [
            server.url,
            *([server.auth.token_url] if isinstance(server.auth, OAuth2Login) else []),
        ]
        self._client = httpx.Client(
            # Through the environment's proxy, a login for this machine would leave it unencrypted.
            mounts={str(httpx.URL(url)): None for url in urls if is_local(url)},
            verify=_trust(server, folder),
            timeout=httpx.Timeout(server.timeout_seconds, connect=server.connect_timeout_seconds),
            headers={"User-Agent": f"dds-pipelines/{__version__}"},
        )
        # Once a request has used up its attempts, hundreds of slices must not each wait as long.
        self._is_down = False
        self._has_answered = False
        # When one request is told to wait, all threads do.
        self._paused_until = 0.0
        # The paging parameters that have been seen to count from 1.
        self.counts_from_one: set[str] = set()
        self._token_lock = threading.Lock()
        self._token, self._renew_at = "", 0.0

    def close(self) -> None:
        self._client.close()

    def url(self, path: str, query: Mapping[str, object] | None = None) -> httpx.URL:
        path, _, written = path.lstrip("/").partition("?")
        fixed = {name: value.get_secret_value() for name, value in self.server.query.items()}
        # Spaces as %20: not every server reads + as one.
        added = urlencode({**fixed, **(query or {})}, quote_via=quote, safe="$,")
        joined = "&".join(filter(None, (written, added)))
        return httpx.URL(f"{self._base}{path}?{joined}" if joined else f"{self._base}{path}")

    def follow(self, origin: httpx.URL, link: str) -> httpx.URL:
        """Where a link or a redirect leads. A server must not steer us, or the login, elsewhere."""
        try:
            target = origin.join(link)
        except (httpx.InvalidURL, ValueError):
            raise BadData(f"{shown(origin)} gives a link that is no address.") from None
        if (target.scheme, target.netloc) != (self._base.scheme, self._base.netloc):
            raise BadData(
                f"{shown(origin)} points to another origin, {shown(target)}, which is not "
                "followed. If the API lives there, change `url`."
            )
        return target

    @contextmanager
    def get(self, url: httpx.URL, accept: str | None = None) -> Iterator[httpx.Response]:
        """A successful response whose body is yet to be read."""
        for _ in range(_MAX_REDIRECTS):
            with closing(self._authorised(url, accept)) as response:
                if response.has_redirect_location:
                    url = self.follow(url, response.headers["Location"])
                    continue
                if not response.is_success or response.status_code in (202, 206):
                    raise _refusal(response)
                try:
                    yield response
                except httpx.RequestError as error:
                    raise Unreachable(f"{shown(url)} was cut off: {_reason(error)}.") from None
                return
        raise BadData(f"{shown(url)} redirects more than {_MAX_REDIRECTS} times.")

    def _authorised(self, url: httpx.URL, accept: str | None) -> httpx.Response:
        def request() -> httpx.Request:
            headers = self._headers.copy()
            headers.update({"Accept": accept} if accept else {})
            headers.update({"Authorization": login} if (login := self._authorization()) else {})
            return self._client.build_request("GET", url, headers=headers)

        response = self._send(request)
        if response.status_code == 401 and isinstance(self.server.auth, OAuth2Login):
            response.close()
            self._renew_at = 0.0
            response = self._send(request)
        return response

    def _send(self, build: Callable[[], httpx.Request]) -> httpx.Response:
        for attempt in count(1):
            self._wait()
            request, asked = build(), None
            try:
                response = self._client.send(request, stream=True)
            except httpx.RequestError as error:
                failure = Unreachable(f"Cannot reach {shown(request.url)}: {_reason(error)}.")
                if _is_untrusted(error):
                    remedy = "Set `ca_file` to the server's certificate or its issuer's."
                    raise Unreachable(f"{failure} {remedy}") from None
                if attempt > 1 and not self._has_answered:  # most likely a wrong address
                    self._is_down = True
            else:
                self._has_answered = True
                if response.status_code not in _PASSING:
                    self._is_down = False
                    return response
                with closing(response):
                    failure, asked = _refusal(response), retry_after(response, time.time())
                if asked and asked > self.server.max_wait_seconds:
                    wait = f"It asks for {asked:.0f} s, over `max_wait_seconds`."
                    raise failure.reworded(f"{failure} {wait}")
            if attempt >= self.server.max_attempts or (self._is_down and asked is None):
                self._is_down = True
                break
            backoff = min(
                self.server.backoff_seconds * 2 ** (attempt - 1), _LONGEST_BACKOFF_SECONDS
            )
            pause = backoff * random.uniform(0.5, 1) if asked is None else asked
            log.info("Attempt %d at %s failed; waiting %.1f s.", attempt, request.url.host, pause)
            self._pause(pause)
        raise failure

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _wait(self) -> None:
        self.check_cancelled()
        while (left := self._paused_until - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))
            self.check_cancelled()

    def _authorization(self) -> str | None:
        match login := self.server.auth:
            case BasicLogin():
                return _basic(login.username, login.password.get_secret_value())
            case BearerLogin():
                return f"Bearer {login.token.get_secret_value().strip()}"
            case OAuth2Login():
                with self._token_lock:
                    if time.monotonic() >= self._renew_at:
                        self._renew(login)
                    return f"Bearer {self._token}"
        return None

    def _renew(self, login: OAuth2Login) -> None:
        form = {"grant_type": "client_credentials"} | (
            {"scope": login.scope} if login.scope else {}
        )
        headers, secret = {"Accept": "application/json"}, login.client_secret.get_secret_value()
        if login.send_as == "basic":
            headers["Authorization"] = _basic(quote(login.client_id, ""), quote(secret, ""))
        else:
            form |= {"client_id": login.client_id, "client_secret": secret}
        request = self._client.build_request("POST", login.token_url, data=form, headers=headers)
        with closing(self._send(lambda: request)) as response:
            if not response.is_success:
                refusal = _refusal(response)
                raise refusal.reworded(f"The login failed. {refusal}")
            try:
                answer = loads(response.read())
                token, seconds = str(answer["access_token"]), float(answer.get("expires_in", 3600))
            except (httpx.RequestError, ValueError, LookupError, TypeError):
                raise Unreachable(f"{login.token_url} answered without a token.") from None
        remember_secret(token)
        self._token, self._renew_at = token, time.monotonic() + max(seconds - 60, seconds / 2)


def shown(url: httpx.URL) -> str:
    """The URL for a message: without its query, which may hold a key."""
    return redact(f"{url.scheme}://{url.netloc.decode()}{url.path}")


def retry_after(response: httpx.Response, now: float) -> float | None:
    """The seconds that the server asks for, whether as a number or as a date."""
    asked = response.headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return float(asked)
    return max(mktime_tz(moment) - now, 0) if (moment := parsedate_tz(asked)) else None


def error_text(body: object) -> str:
    """The gist of an error object as DATEV, OData, OAuth2 and most others write it."""
    if isinstance(body, dict):
        keys = ("error", "code", "error_description", "title", "message", "detail", "request_id")
        return " ".join(error_text(body[key]) for key in keys if body.get(key))
    text = body.decode() if isinstance(body, bytes) else str(body)
    return redact(" ".join(text.split()))[:300]


def _refusal(response: httpx.Response) -> ErrorStatus:
    detail = ""
    with suppress(httpx.RequestError, ValueError):
        detail = error_text(loads(b"".join(islice(response.iter_bytes(4096), 4))))
    remedy = "Check `auth` and the account's rights." if response.status_code in (401, 403) else ""
    if response.status_code == 401 and _needs_windows_login(response):
        remedy = (
            "The server asks for a Windows login (Negotiate or NTLM), which is not supported. Have "
            "it accept one of the logins that `auth.kind` offers: basic, bearer or oauth2."
        )
    status = f"{shown(response.url)} answered {response.status_code} {response.reason_phrase}"
    message = f"{': '.join(filter(None, (status, detail))).rstrip('. ')}. {remedy}"
    return ErrorStatus(message.rstrip(), response.status_code, bool(detail))


def _needs_windows_login(response: httpx.Response) -> bool:
    """Whether the server offers that login, and none of ours."""
    offers = response.headers.get("WWW-Authenticate", "").lower()
    schemes = set(re.findall(r"(?:^|,) *(negotiate|ntlm|basic|bearer)(?= |,|$)", offers))
    return bool(schemes) and schemes <= {"negotiate", "ntlm"}


def _reason(error: Exception) -> str:
    return redact(str(error).rstrip(".") or type(error).__name__)


def _is_untrusted(error: BaseException | None) -> bool:
    """Whether the error goes back to a certificate that could not be verified."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _basic(user: str, password: str) -> str:
    encoded = b64encode(f"{user}:{password}".encode()).decode()
    remember_secret(encoded)
    return f"Basic {encoded}"


def _trust(server: Server, folder: Path) -> ssl.SSLContext:
    """The public authorities, the machine's (a company's own among them), and `ca_file`."""
    context = httpx.create_ssl_context()
    context.load_default_certs()
    if server.ca_file:
        try:
            context.load_verify_locations(folder / server.ca_file)
        except OSError as error:
            raise Unreachable(f"Cannot use the `ca_file` {server.ca_file}: {error}.") from None
    return context
