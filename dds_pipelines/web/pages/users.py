"""Accounts and the audit trail, for admins."""

from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.access import audit, credentials
from dds_pipelines.web.access.accounts import Accounts, RightsChanged
from dds_pipelines.web.access.model import Account, Refused, Rights, Role, spoken
from dds_pipelines.web.access.passwords import random_password
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_AUDIT_PAGE = 100


@routes.add("GET", "/dds/users", Role.ADMIN)
def user_list(visit: Visit) -> Response:
    return _list(visit)


@routes.add("POST", "/dds/users", Role.ADMIN)
def add_user(visit: Visit) -> Response:
    rights = _chosen_rights(visit)
    password = None if visit.field("no_password") else random_password()
    try:
        user = Accounts(visit.connection).add(visit.field("email"), rights, password)
    except UsageError as error:
        return _list(visit, {"email": str(error)})
    visit.audit("add user", user.email, str(rights))
    return _detail(visit, user, password)


@routes.add("GET", "/dds/user", Role.ADMIN)
def user_detail(visit: Visit) -> Response:
    return _detail(visit, _named(visit, visit.query.get("email", "")))


@routes.add("POST", "/dds/user/rights", Role.ADMIN)
def change_rights(visit: Visit) -> Response:
    user, rights = _managed(visit), _chosen_rights(visit)
    if user.single_sign_on:
        raise UsageError(f"The rights of {user.email} come from its groups at each login.")
    try:
        if visit.field("rights_shown") != str(user.rights):
            raise RightsChanged(user.email)
        Accounts(visit.connection).change_rights(user, rights)
    except RightsChanged as error:
        return _detail(visit, _named(visit, user.email), conflict=str(error))
    visit.audit("change user", user.email, f"{user.rights} -> {rights}")
    return visit.redirect(link("user", email=user.email), "The rights are saved.")


@routes.add("POST", "/dds/user/password", Role.ADMIN)
def reset_password(visit: Visit) -> Response:
    user, password = _managed(visit), random_password()
    Accounts(visit.connection).set_password(user, password)
    visit.audit("set password", user.email)
    return _detail(visit, user, password)


@routes.add("POST", "/dds/user/revoke", Role.ADMIN)
def revoke_credentials(visit: Visit) -> Response:
    user = _managed(visit)
    Accounts(visit.connection).revoke_credentials(user.email)
    visit.audit("revoke sessions and tokens", user.email)
    return visit.redirect(link("user", email=user.email), "Its sessions and tokens have ended.")


@routes.add("POST", "/dds/user/remove", Role.ADMIN)
def remove_user(visit: Visit) -> Response:
    user = _managed(visit)
    Accounts(visit.connection).remove(user.email, visit.now)
    visit.audit("remove user", user.email)
    return visit.redirect(link("users"), f"{user.email} is removed.")


@routes.add("GET", "/dds/audit", Role.ADMIN)
def audit_trail(visit: Visit) -> Response:
    search = visit.query.get("q", "").strip()
    found = audit.entries(visit.connection, _AUDIT_PAGE + 1, search, visit.number("before"))
    shown = found[:_AUDIT_PAGE]
    older = link("audit", q=search, before=shown[-1].id) if found != shown else None
    return visit.page("audit", entries=shown, search=search, older=older)


def _named(visit: Visit, email: str) -> Account:
    if user := Accounts(visit.connection).find(email):
        return user
    raise NotFound("There is no such account.")


def _obstacle(admin: Account, user: Account) -> str:
    if user.email == admin.email:
        # This also keeps the last system admin from locking everyone out.
        return "Your own account is changed by another admin, or with `dds user`."
    return "" if admin.rights.cover(user.rights) else "This account has rights that you lack."


def _managed(visit: Visit) -> Account:
    user = _named(visit, visit.field("email"))
    if obstacle := _obstacle(visit.account, user):
        raise Refused(obstacle)
    return user


def _chosen_rights(visit: Visit) -> Rights:
    try:
        role, clearance = Role(visit.field("role")), Confidentiality(visit.field("clearance"))
    except ValueError:
        raise UsageError("Choose a role and a clearance from the lists.") from None
    rights = Rights(role, clearance, bool(visit.field("may_download")))
    if not visit.account.rights.cover(rights):
        raise Refused("You cannot grant rights that you lack.")
    return rights


def _choices(admin: Account) -> dict[str, Any]:
    return {
        "roles": {r.value: r.value for r in Role if r.rank <= admin.rights.role.rank},
        "levels": {c.value: spoken(c) for c in Confidentiality if admin.is_cleared_for(c)},
    }


def _form_values(rights: Rights) -> dict[str, Any]:
    names = {"role": rights.role.value, "clearance": rights.clearance.value}
    return names | {"may_download": rights.may_download}


def _list(visit: Visit, errors: dict[str, str] | None = None) -> Response:
    return visit.page(
        "users",
        400 if errors else 200,
        users=Accounts(visit.connection).select(),
        values=dict(visit.form) if errors else _form_values(Rights.of(Role.USER)),
        errors=errors or {},
        **_choices(visit.account),
    )


def _detail(
    visit: Visit, user: Account, password: str | None = None, conflict: str = ""
) -> Response:
    return visit.page(
        "user",
        409 if conflict else 200,
        conflict=conflict,
        user=user,
        password=password,
        obstacle=_obstacle(visit.account, user),
        tokens=credentials.tokens_of(visit.connection, user.email),
        values=_form_values(user.rights),
        errors={},
        **_choices(visit.account),
    )
