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
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

CALLBACK = f"{LOGIN}/callback"
_HANDSHAKE_SECONDS = 600


@routes.add("GET", LOGIN, None)
def login_form(context: RequestContext) -> Response:
    """Show the login form."""
    return _form(context, context.query.get("next", ""))


@routes.add("POST", LOGIN, None)
def log_in(context: RequestContext) -> Response:
    """Check a mail address and password, and start a session."""
    email = context.field("email").lower()[:LONGEST_ADDRESS]
    password, destination = str(context.form.get("password", "")), context.field("next")
    address = client_address(context.request)
    try:
        is_right = is_password_of(context.connection, email, password, address, context.now)
    except Throttled as error:
        response = _form(context, destination, 429, str(error))
        response.headers["Retry-After"] = str(error.seconds)
        return response
    if not is_right:
        # People do type their password into the first field.
        known = context.connection.execute("SELECT FROM dds.accounts WHERE email = %s", [email])
        context.audit("login refused", "password", actor=email if known.rowcount else "unknown")
        return _form(context, destination, 401, "The address or the password is wrong.")
    context.audit("log in", "password", actor=email)
    return start_session(context, email, destination)


@routes.add("GET", f"{LOGIN}/sso", None)
def go_to_provider(context: RequestContext) -> Response:
    """Send the browser to the single sign-on provider."""
    handshake = Handshake(local_path(context.query.get("next", "")))
    try:
        response = context.redirect(_provider(context).login_url(handshake))
    except NotFound:
        raise
    except (DdsError, OSError) as error:
        return _form(context, handshake.destination, 503, describe(error))
    context.set_cookie(response, "sso", urlencode(asdict(handshake)), _HANDSHAKE_SECONDS)
    return response


@routes.add("GET", CALLBACK, None)
def return_from_provider(context: RequestContext) -> Response:
    """Finish a single sign-on when the browser comes back from the provider."""
    provider, actor = _provider(context), ""
    try:
        handshake = _handshake(context)
        claims = provider.claims(context.query["code"], handshake)
        actor = str(claims.get(provider.settings.email_claim, claims["sub"]))
        account = admit(context.connection, provider.settings, claims)
    except DdsError as error:
        if actor:
            context.audit("login refused", "single sign-on", describe(error), actor)
        response = _form(context, "", 403 if isinstance(error, Refused) else 400, describe(error))
    else:
        context.audit("log in", "single sign-on", str(account.rights), account.email)
        response = start_session(context, account.email, handshake.destination)
    context.set_cookie(response, "sso", "", seconds=0)
    return response


@routes.add("GET", f"{LOGIN}/done", Role.USER)
def logged_in_again(context: RequestContext) -> Response:
    """End a login that was made in a new tab, for the sake of a form in another."""
    return context.redirect("/dds/", "You are logged in. What you entered waits in the other tab.")


@routes.add("POST", "/dds/logout", Role.USER)
def log_out(context: RequestContext) -> Response:
    """End the user's session."""
    credentials.close_session(context.connection, context.cookie("session"))
    response = context.redirect(LOGIN, "You are logged out.")
    context.set_cookie(response, "session", "", seconds=0)
    return response


def start_session(
    context: RequestContext, email: str, destination: str, notice: str = ""
) -> Response:
    """Open a session, set its cookie, and send the browser to its destination."""
    try:
        sessions = context.site.project_folder.settings.sessions
    except InvalidConfig:
        # Someone must be able to log in and see what is broken.
        sessions = Sessions()
    lifetime = timedelta(hours=sessions.lifetime_hours)
    credentials.close_session(context.connection, context.cookie("session"))
    secret = credentials.open_session(context.connection, email, context.now, lifetime)
    response = context.redirect(_landing(local_path(destination)), notice)
    context.set_cookie(response, "session", secret, int(lifetime.total_seconds()))
    return response


def _landing(path: str) -> str:
    """Return the page that a browser is sent to after the login.

    Sent straight to a file, a browser would save it and go on showing the login form.
    """
    if path.startswith("/dds/runs/") and path.endswith("/download"):
        return path.removesuffix("/download") + "?download=1"
    return path


def _form(
    context: RequestContext, destination: str, status: int = 200, error: str = ""
) -> Response:
    try:
        sso = context.site.project_folder.settings.single_sign_on
    except InvalidConfig:
        sso, error = None, error or "config/platform.yaml has a problem, so only passwords work."
    values = {"destination": local_path(destination), "email": context.field("email")}
    return context.page("login", status, error=error, provider=sso and sso.label, **values)


def _provider(context: RequestContext) -> Provider:
    project_folder = context.site.project_folder
    try:
        settings: SingleSignOn | None = project_folder.settings.single_sign_on
    except InvalidConfig:
        # Its problems quote the file, and this user is not logged in.
        settings = None
    if settings is None:
        raise NotFound("Single sign-on is not set up.")
    base = configured_url(context.site) or str(context.request.base_url).rstrip("/")
    return Provider(project_folder, settings, base + CALLBACK)


def _handshake(context: RequestContext) -> Handshake:
    kept = dict(parse_qsl(context.cookie("sso")))
    state = context.query.get("state", "")
    complete = kept.keys() == asdict(Handshake("")).keys()
    if not complete or not secrets.compare_digest(kept["state"].encode(), state.encode()):
        raise UsageError("This login was not started in this browser, or took too long. Try again.")
    if "code" not in context.query:
        raise Refused(f"The provider refused the login: {context.query.get('error', '')[:80]}")
    return Handshake(**kept)
