"""Logging in and out."""

import secrets
from dataclasses import asdict
from datetime import timedelta
from urllib.parse import parse_qsl, urlencode

from starlette.responses import Response

from dds_pipelines.config.platform import Sessions, SingleSignOn
from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError, describe
from dds_pipelines.web.access import credentials
from dds_pipelines.web.access.accounts import LONGEST_ADDRESS
from dds_pipelines.web.access.gate import LOGIN, client_address, configured_url, local_path
from dds_pipelines.web.access.model import Refused, Role
from dds_pipelines.web.access.passwords import Throttled, is_password_of
from dds_pipelines.web.access.sso import Handshake, Provider, admit
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

CALLBACK = f"{LOGIN}/callback"
_HANDSHAKE_SECONDS = 600


@routes.add("GET", LOGIN, None)
def login_form(visit: Visit) -> Response:
    return _form(visit, visit.query.get("next", ""))


@routes.add("POST", LOGIN, None)
def log_in(visit: Visit) -> Response:
    email = visit.field("email").lower()[:LONGEST_ADDRESS]
    password, destination = str(visit.form.get("password", "")), visit.field("next")
    address = client_address(visit.request)
    try:
        is_right = is_password_of(visit.connection, email, password, address, visit.now)
    except Throttled as error:
        response = _form(visit, destination, 429, str(error))
        response.headers["Retry-After"] = str(error.seconds)
        return response
    if not is_right:
        # People do type their password into the first field.
        known = visit.connection.execute("SELECT FROM dds.accounts WHERE email = %s", [email])
        visit.audit("login refused", "password", actor=email if known.rowcount else "unknown")
        return _form(visit, destination, 401, "The address or the password is wrong.")
    visit.audit("log in", "password", actor=email)
    return start_session(visit, email, destination)


@routes.add("GET", f"{LOGIN}/sso", None)
def go_to_provider(visit: Visit) -> Response:
    handshake = Handshake(local_path(visit.query.get("next", "")))
    try:
        response = visit.redirect(_provider(visit).login_url(handshake))
    except NotFound:
        raise
    except (DdsError, OSError) as error:
        return _form(visit, handshake.destination, 503, describe(error))
    visit.set_cookie(response, "sso", urlencode(asdict(handshake)), _HANDSHAKE_SECONDS)
    return response


@routes.add("GET", CALLBACK, None)
def return_from_provider(visit: Visit) -> Response:
    provider, actor = _provider(visit), ""
    try:
        handshake = _handshake(visit)
        claims = provider.claims(visit.query["code"], handshake)
        actor = str(claims.get(provider.settings.email_claim, claims["sub"]))
        account = admit(visit.connection, provider.settings, claims)
    except DdsError as error:
        if actor:
            visit.audit("login refused", "single sign-on", describe(error), actor)
        response = _form(visit, "", 403 if isinstance(error, Refused) else 400, describe(error))
    else:
        visit.audit("log in", "single sign-on", str(account.rights), account.email)
        response = start_session(visit, account.email, handshake.destination)
    visit.set_cookie(response, "sso", "", seconds=0)
    return response


@routes.add("POST", "/dds/logout", Role.USER)
def log_out(visit: Visit) -> Response:
    credentials.close_session(visit.connection, visit.cookie("session"))
    response = visit.redirect(LOGIN, "You are logged out.")
    visit.set_cookie(response, "session", "", seconds=0)
    return response


def start_session(visit: Visit, email: str, destination: str, notice: str = "") -> Response:
    try:
        sessions = visit.site.home.settings.sessions
    except InvalidConfig:
        # Someone must be able to log in and see what is broken.
        sessions = Sessions()
    lifetime = timedelta(hours=sessions.lifetime_hours)
    credentials.close_session(visit.connection, visit.cookie("session"))
    secret = credentials.open_session(visit.connection, email, visit.now, lifetime)
    response = visit.redirect(_landing(local_path(destination)), notice)
    visit.set_cookie(response, "session", secret, int(lifetime.total_seconds()))
    return response


def _landing(path: str) -> str:
    """Sent straight to a file, a browser would save it and go on showing the login form."""
    if path.startswith("/dds/runs/") and path.endswith("/download"):
        return path.removesuffix("/download") + "?download=1"
    return path


def _form(visit: Visit, destination: str, status: int = 200, error: str = "") -> Response:
    try:
        sso = visit.site.home.settings.single_sign_on
    except InvalidConfig:
        sso, error = None, error or "config/platform.yaml has a problem, so only passwords work."
    values = {"destination": local_path(destination), "email": visit.field("email")}
    return visit.page("login", status, error=error, provider=sso and sso.label, **values)


def _provider(visit: Visit) -> Provider:
    home = visit.site.home
    try:
        settings: SingleSignOn | None = home.settings.single_sign_on
    except InvalidConfig:
        # Its problems quote the file, and this visitor is not logged in.
        settings = None
    if settings is None:
        raise NotFound("Single sign-on is not set up.")
    base = configured_url(visit.site) or str(visit.request.base_url).rstrip("/")
    return Provider(home, settings, base + CALLBACK)


def _handshake(visit: Visit) -> Handshake:
    kept = dict(parse_qsl(visit.cookie("sso")))
    state = visit.query.get("state", "")
    complete = kept.keys() == asdict(Handshake("")).keys()
    if not complete or not secrets.compare_digest(kept["state"].encode(), state.encode()):
        raise UsageError("This login was not started in this browser, or took too long. Try again.")
    if "code" not in visit.query:
        raise Refused(f"The provider refused the login: {visit.query.get('error', '')[:80]}")
    return Handshake(**kept)
