"""Accounts and the audit trail, for admins."""

from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.access import audit, credentials
from dds_pipelines.web.access.accounts import Accounts, RightsChanged
from dds_pipelines.web.access.model import Account, Refused, Rights, Role, spoken
from dds_pipelines.web.access.passwords import random_password
from dds_pipelines.web.access.succession import by_author, hand_over
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_AUDIT_PAGE = 100
_NOBODY = "none"


@routes.add("GET", "/dds/users", Role.ADMIN)
def user_list(context: RequestContext) -> Response:
    """List the accounts."""
    return _list(context)


@routes.add("POST", "/dds/users", Role.ADMIN)
def add_user(context: RequestContext) -> Response:
    """Create an account."""
    rights = _chosen_rights(context)
    password = None if context.field("no_password") else random_password()
    try:
        user = Accounts(context.connection).add(context.field("email"), rights, password)
    except UsageError as error:
        return _list(context, {"email": str(error)})
    context.audit("add user", user.email, str(rights))
    page = link("user", email=user.email)
    return context.reveal(page, password) if password else context.redirect(page, "It is added.")


@routes.add("GET", "/dds/user", Role.ADMIN)
def user_detail(context: RequestContext) -> Response:
    """Show one account, or what a removed one has left behind."""
    email = context.query.get("email", "")
    if rights := Accounts(context.connection).removed().get(email):
        return _detail(context, Account(email, rights), is_removed=True)
    return _detail(context, _named(context, email))


@routes.add("POST", "/dds/user/rights", Role.ADMIN)
def change_rights(context: RequestContext) -> Response:
    """Change an account's role, clearance and right to download."""
    user, rights = _managed(context), _chosen_rights(context)
    if user.single_sign_on:
        raise UsageError(f"The rights of {user.email} come from its groups at each login.")
    try:
        if context.field("rights_shown") != str(user.rights):
            raise RightsChanged(user.email)
        Accounts(context.connection).change_rights(user, rights)
    except RightsChanged as error:
        return _detail(context, _named(context, user.email), conflict=str(error))
    context.audit("change user", user.email, f"{user.rights} -> {rights}")
    return context.redirect(link("user", email=user.email), "The rights are saved.")


@routes.add("POST", "/dds/user/password", Role.ADMIN)
def reset_password(context: RequestContext) -> Response:
    """Give an account a new random password, and show it."""
    user, password = _managed(context), random_password()
    Accounts(context.connection).set_password(user, password)
    context.audit("set password", user.email)
    return context.reveal(link("user", email=user.email), password)


@routes.add("POST", "/dds/user/revoke", Role.ADMIN)
def revoke_credentials(context: RequestContext) -> Response:
    """End an account's sessions, and revoke its API tokens."""
    user = _managed(context)
    Accounts(context.connection).revoke_credentials(user.email)
    context.audit("revoke sessions and tokens", user.email)
    return context.redirect(link("user", email=user.email), "Its sessions and tokens have ended.")


@routes.add("POST", "/dds/user/remove", Role.ADMIN)
def remove_user(context: RequestContext) -> Response:
    """Remove an account, and hand its jobs, templates and blocks over if the form says to whom."""
    user = _managed(context)
    handed = _hand_over(context, user) if context.field("successor") else ""
    Accounts(context.connection).remove(user.email, context.now)
    context.audit("remove user", user.email)
    return context.redirect(link("users"), f"{user.email} is removed. {handed}")


@routes.add("POST", "/dds/user/successor", Role.ADMIN)
def name_successor(context: RequestContext) -> Response:
    """Hand over what a removed account has left behind."""
    email = context.field("email")
    if not (rights := Accounts(context.connection).removed().get(email)):
        raise NotFound("There is no such removed account.")
    if obstacle := _obstacle(context.account, Account(email, rights)):
        raise Refused(obstacle)
    return context.redirect(link("users"), _hand_over(context, Account(email, rights)))


def _hand_over(context: RequestContext, user: Account) -> str:
    chosen = context.field("successor")
    if chosen not in _successors(context, user):
        raise UsageError("Choose a new author from the list.")
    successor = None if chosen == _NOBODY else _named(context, chosen)
    files = hand_over(context.site.project_folder, user.email, successor, context.audit)
    heir = successor.email if successor else "the admins"
    return f"Its jobs, templates and blocks ({len(files):,}) now belong to {heir}."


def _successors(context: RequestContext, user: Account) -> dict[str, str]:
    """The accounts that may take over. One with a lower clearance may be unable to run the jobs."""
    choices = {_NOBODY: "None: they belong to the admins"}
    for other in Accounts(context.connection).select("email <> %s", [user.email]):
        level = other.rights.clearance
        caveat = f" (cleared only up to {spoken(level)})" if level < user.rights.clearance else ""
        choices[other.email] = other.email + caveat
    return choices


@routes.add("GET", "/dds/audit", Role.ADMIN)
def audit_trail(context: RequestContext) -> Response:
    """Show the audit trail, newest first."""
    search = context.query.get("q", "").strip()
    found = audit.entries(context.connection, _AUDIT_PAGE + 1, search, context.number("before"))
    shown = found[:_AUDIT_PAGE]
    older = link("audit", q=search, before=shown[-1].id) if found != shown else None
    return context.page("audit", entries=shown, search=search, older=older)


def _named(context: RequestContext, email: str) -> Account:
    if user := Accounts(context.connection).find(email):
        return user
    raise NotFound("There is no such account.")


def _obstacle(admin: Account, user: Account) -> str:
    if user.email == admin.email:
        # This also keeps the last system admin from locking everyone out.
        return "Your own account is changed by another admin."
    return "" if admin.rights.cover(user.rights) else "This account has rights that you lack."


def _managed(context: RequestContext) -> Account:
    user = _named(context, context.field("email"))
    if obstacle := _obstacle(context.account, user):
        raise Refused(obstacle)
    return user


def _chosen_rights(context: RequestContext) -> Rights:
    try:
        role = Role(context.field("role"))
        usual = min(Rights.of(role).clearance, context.account.rights.clearance)
        clearance = Confidentiality(context.field("clearance") or usual)
    except ValueError:
        raise UsageError("Choose a role and a clearance from the lists.") from None
    rights = Rights(role, clearance, bool(context.field("may_download")))
    if not context.account.rights.cover(rights):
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


def _list(context: RequestContext, errors: dict[str, str] | None = None) -> Response:
    accounts, authored = Accounts(context.connection), by_author(context.site.project_folder)
    usual = _form_values(Rights.of(Role.USER)) | {"clearance": ""}
    return context.page(
        "users",
        400 if errors else 200,
        users=accounts.select(),
        orphans={email: authored[email] for email in accounts.removed() if authored[email]},
        values=dict(context.form) if errors else usual,
        errors=errors or {},
        **_choices(context.account),
    )


def _detail(
    context: RequestContext, user: Account, conflict: str = "", is_removed: bool = False
) -> Response:
    return context.page(
        "user",
        409 if conflict else 200,
        conflict=conflict,
        user=user,
        is_removed=is_removed,
        password=context.revealed,
        authored=by_author(context.site.project_folder)[user.email],
        successors=_successors(context, user),
        obstacle=_obstacle(context.account, user),
        tokens=credentials.tokens_of(context.connection, user.email),
        values=_form_values(user.rights),
        errors={},
        **_choices(context.account),
    )
