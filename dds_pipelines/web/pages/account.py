"""One's own password and API tokens."""

from starlette.responses import Response

from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.access import credentials
from dds_pipelines.web.access.accounts import Accounts
from dds_pipelines.web.access.gate import client_address
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.access.passwords import SHORTEST, Throttled, is_password_of
from dds_pipelines.web.pages.login import start_session
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_LIFETIMES = {"30": "30 days", "90": "90 days", "365": "A year", "": "Until revoked"}


@routes.add("GET", "/dds/account", Role.USER)
def own_account(context: RequestContext) -> Response:
    """Show the user's own account and API tokens."""
    return _page(context)


@routes.add("POST", "/dds/account/password", Role.USER)
def change_password(context: RequestContext) -> Response:
    """Change the user's own password."""
    email, address = context.account.email, client_address(context.request)
    current, new, again = (str(context.form.get(name, "")) for name in ("current", "new", "again"))
    if new != again:
        return _page(context, {"again": "This differs from the new password."})
    try:
        if not is_password_of(context.connection, email, current, address, context.now):
            return _page(context, {"current": "This is not your password."})
        Accounts(context.connection).set_password(context.account, new)
    except Throttled as error:
        return _page(context, {"current": str(error)})
    except UsageError as error:
        return _page(context, {"new": str(error)})
    context.audit("set password", email)
    notice = "Your password is changed, and your other sessions have ended."
    return start_session(context, email, link("account"), notice)


@routes.add("POST", "/dds/account/tokens", Role.USER)
def create_token(context: RequestContext) -> Response:
    """Create an API token for the user, and show its secret."""
    email, days = context.account.email, context.field("days")
    if days not in _LIFETIMES:
        return _page(context, {"days": "Choose one of these."})
    try:
        number, secret = credentials.issue_token(
            context.connection, email, context.field("label"), context.now, int(days or 0)
        )
    except UsageError as error:
        return _page(context, {"label": str(error)})
    context.audit("create token", email, f"token {number}")
    return context.reveal(link("account"), secret)


@routes.add("POST", "/dds/account/tokens/{number:int}/revoke", Role.USER)
def revoke_token(context: RequestContext, number: int) -> Response:
    """Revoke one of the user's own API tokens."""
    credentials.revoke_token(context.connection, context.account.email, number)
    context.audit("revoke token", context.account.email, f"token {number}")
    return context.redirect(link("account"), "The token is revoked.")


def _page(context: RequestContext, errors: dict[str, str] | None = None) -> Response:
    return context.page(
        "account",
        400 if errors else 200,
        tokens=credentials.tokens_of(context.connection, context.account.email),
        lifetimes=_LIFETIMES,
        shortest=SHORTEST,
        secret=context.revealed,
        admins=[one.email for one in Accounts(context.connection).select("role <> 'user'")],
        values={"days": "90"},
        errors=errors or {},
    )
