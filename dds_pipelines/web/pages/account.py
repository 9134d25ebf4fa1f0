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
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_LIFETIMES = {"30": "30 days", "90": "90 days", "365": "A year", "": "Until revoked"}


@routes.add("GET", "/dds/account", Role.USER)
def own_account(visit: Visit) -> Response:
    return _page(visit)


@routes.add("POST", "/dds/account/password", Role.USER)
def change_password(visit: Visit) -> Response:
    email, address = visit.account.email, client_address(visit.request)
    current, new, again = (str(visit.form.get(name, "")) for name in ("current", "new", "again"))
    if new != again:
        return _page(visit, {"again": "This differs from the new password."})
    try:
        if not is_password_of(visit.connection, email, current, address, visit.now):
            return _page(visit, {"current": "This is not your password."})
        Accounts(visit.connection).set_password(visit.account, new)
    except Throttled as error:
        return _page(visit, {"current": str(error)})
    except UsageError as error:
        return _page(visit, {"new": str(error)})
    visit.audit("set password", email)
    notice = "Your password is changed, and your other sessions have ended."
    return start_session(visit, email, link("account"), notice)


@routes.add("POST", "/dds/account/tokens", Role.USER)
def create_token(visit: Visit) -> Response:
    email, days = visit.account.email, visit.field("days")
    if days not in _LIFETIMES:
        return _page(visit, {"days": "Choose one of these."})
    try:
        number, secret = credentials.issue_token(
            visit.connection, email, visit.field("label"), visit.now, int(days or 0)
        )
    except UsageError as error:
        return _page(visit, {"label": str(error)})
    visit.audit("create token", email, f"token {number}")
    return _page(visit, secret=secret)


@routes.add("POST", "/dds/account/tokens/{number:int}/revoke", Role.USER)
def revoke_token(visit: Visit, number: int) -> Response:
    credentials.revoke_token(visit.connection, visit.account.email, number)
    visit.audit("revoke token", visit.account.email, f"token {number}")
    return visit.redirect(link("account"), "The token is revoked.")


def _page(visit: Visit, errors: dict[str, str] | None = None, secret: str = "") -> Response:
    return visit.page(
        "account",
        400 if errors else 200,
        tokens=credentials.tokens_of(visit.connection, visit.account.email),
        lifetimes=_LIFETIMES,
        shortest=SHORTEST,
        secret=secret,
        values={"days": "90"},
        errors=errors or {},
    )
