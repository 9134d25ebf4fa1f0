"""Commands on accounts, tokens and the audit trail."""

import getpass
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dds_pipelines.cli.common import command_group, invocation, record_audit, table
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.access.model import Account, Rights, Role

if TYPE_CHECKING:
    from dds_pipelines.config.project_folder import ProjectFolder
    from dds_pipelines.web.access.accounts import Accounts

app = command_group("Manage logins.")

Email = Annotated[str, typer.Argument(metavar="EMAIL", help="The account's mail address.")]
Clearance = Annotated[
    Confidentiality | None, typer.Option(help="The highest confidentiality level it may handle.")
]
FromStdin = Annotated[
    bool,
    typer.Option(
        "--password-stdin", help="Read the password from standard input. Default: a random one."
    ),
]


def first_login(project_folder: "ProjectFolder") -> dict[str, str] | None:
    """Creates the first system admin, if there has never been an account."""
    from dds_pipelines.web.access.accounts import FIRST_ADMIN, Accounts

    with project_folder.connect() as connection, connection.transaction():
        accounts = Accounts(connection)
        if password := accounts.add_first_admin():
            record_audit(accounts.connection, "add user", FIRST_ADMIN, "the first start")
            return {"email": FIRST_ADMIN, "password": password}
    return None


@app.command()
def add(
    context: typer.Context,
    email: Email,
    role: Annotated[Role, typer.Option(help="What it may do.")] = Role.USER,
    clearance: Clearance = None,
    download: Annotated[bool, typer.Option(help="Whether it may download files.")] = True,
    password_stdin: FromStdin = False,
    no_password: Annotated[
        bool, typer.Option("--no-password", help="For tokens or single sign-on only.")
    ] = False,
) -> None:
    """Create an account."""
    if password_stdin and no_password:
        raise UsageError("Give either --password-stdin or --no-password.")
    chosen = None if no_password else _new_password(password_stdin)
    with _accounts(context) as accounts:
        account = accounts.add(email, Rights.of(role, clearance, download), chosen)
        record_audit(accounts.connection, "add user", account.email, str(account.rights))
    shown = None if password_stdin else chosen
    text = f"Added {account.email}: {account.rights}.{_password_note(shown)}"
    invocation(context).answer(_summary(account) | {"password": shown}, text)


@app.command("list")
def list_accounts(context: typer.Context) -> None:
    """All accounts."""
    with _accounts(context) as accounts:
        found = accounts.select()
    rows = [
        (a.email, a.rights, a.last_login_at and f"{a.last_login_at:%Y-%m-%d %H:%M%z}")
        for a in found
    ]
    text = table(("EMAIL", "RIGHTS", "LAST LOGIN"), rows)
    invocation(context).answer({"users": list(map(_summary, found))}, text)


@app.command("set")
def set_rights(
    context: typer.Context,
    email: Email,
    role: Annotated[Role | None, typer.Option(help="What it may do.")] = None,
    clearance: Clearance = None,
    download: Annotated[
        bool | None, typer.Option("--download/--no-download", help="Whether it may download files.")
    ] = None,
) -> None:
    """Change an account's rights. They hold from its next request."""
    with _accounts(context) as accounts:
        account = accounts.get(email)
        old = account.rights
        rights = Rights(
            role or old.role,
            old.clearance if clearance is None else clearance,
            old.may_download if download is None else download,
        )
        accounts.change_rights(account, rights)
        record_audit(accounts.connection, "change user", account.email, f"{old} -> {rights}")
        account = accounts.get(email)
    invocation(context).answer(_summary(account), f"{account.email}: {rights}.")


@app.command()
def password(context: typer.Context, email: Email, password_stdin: FromStdin = False) -> None:
    """Give an account a new password, and end its sessions."""
    chosen = _new_password(password_stdin)
    with _accounts(context) as accounts:
        account = accounts.get(email)
        accounts.set_password(account, chosen)
        record_audit(accounts.connection, "set password", account.email)
    shown = None if password_stdin else chosen
    text = f"{account.email} has a new password.{_password_note(shown)}"
    invocation(context).answer({"email": account.email, "password": shown}, text)


@app.command()
def remove(
    context: typer.Context,
    email: Email,
    successor: Annotated[
        str | None,
        typer.Option(
            metavar="EMAIL",
            help="The new author of its jobs, templates and blocks, or `none` for the admins. "
            "It can also be given later, for an account that is removed already.",
        ),
    ] = None,
) -> None:
    """Remove an account, with its sessions and tokens."""
    from dds_pipelines.web.access.succession import by_author, hand_over

    project_folder, email = invocation(context).project_folder, email.strip().lower()
    with _accounts(context) as accounts:
        if not (successor and email in accounts.removed()):
            accounts.remove(accounts.get(email).email, utc_now())
            record_audit(accounts.connection, "remove user", email)
        handed, text = [], f"Removed {email}."
        if successor:
            heir = None if successor == "none" else accounts.get(successor)
            files = hand_over(
                project_folder, email, heir, partial(record_audit, accounts.connection)
            )
            handed = [f"{one.noun} {one.name}" for one in files]
            whom = heir.email if heir else "the admins"
            text += f" Handed to {whom}: {', '.join(handed) or 'nothing'}."
    if left := [f"{one.noun} {one.name}" for one in by_author(project_folder)[email]]:
        text += (
            f" It is still the author of: {', '.join(left)}.\nIts jobs export only public data "
            f"until you run `dds user remove {email} --successor EMAIL`, or `--successor none`."
        )
    invocation(context).answer({"removed": email, "handed_over": handed, "left": left}, text)


@app.command()
def token(
    context: typer.Context,
    email: Email,
    label: Annotated[str, typer.Option(help="What it is for.")] = "",
    days: Annotated[int | None, typer.Option(min=1, max=3650, help="Its lifetime.")] = None,
) -> None:
    """Print a new API token, and nothing else."""
    from dds_pipelines.web.access.credentials import issue_token

    with _accounts(context) as accounts:
        account = accounts.get(email)
        number, secret = issue_token(accounts.connection, account.email, label, utc_now(), days)
        record_audit(accounts.connection, "create token", account.email, f"token {number}")
    invocation(context).answer({"id": number, "token": secret}, secret)


@app.command()
def tokens(context: typer.Context, email: Email) -> None:
    """An account's API tokens."""
    from dds_pipelines.web.access.credentials import tokens_of

    with _accounts(context) as accounts:
        found = tokens_of(accounts.connection, accounts.get(email).email)
    rows = [
        (t.id, t.label, *(at and at.date() for at in (t.created_at, t.expires_at, t.last_used_at)))
        for t in found
    ]
    text = table(("TOKEN", "LABEL", "CREATED", "EXPIRES", "LAST USED"), rows)
    invocation(context).answer({"tokens": list(map(asdict, found))}, text)


@app.command()
def revoke(
    context: typer.Context,
    email: Email,
    number: Annotated[int, typer.Argument(metavar="TOKEN", help="As `dds user tokens` shows.")],
) -> None:
    """Revoke an API token."""
    from dds_pipelines.web.access.credentials import revoke_token

    with _accounts(context) as accounts:
        account = accounts.get(email)
        revoke_token(accounts.connection, account.email, number)
        record_audit(accounts.connection, "revoke token", account.email, f"token {number}")
    invocation(context).answer({"revoked": number}, f"Revoked token {number}.")


@app.command()
def audit(
    context: typer.Context,
    search: Annotated[str, typer.Option(help="Only entries with this text.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many to show.")] = 50,
) -> None:
    """Who changed, started or downloaded what, newest first."""
    from dds_pipelines.web.access.audit import entries

    with _accounts(context) as accounts:
        found = entries(accounts.connection, limit, search)
    rows = [(f"{e.at:%Y-%m-%d %H:%M:%S%z}", e.actor, e.action, e.subject, e.detail) for e in found]
    text = table(("TIME", "WHO", "ACTION", "SUBJECT", "DETAIL"), rows)
    invocation(context).answer({"entries": list(map(asdict, found))}, text)


@contextmanager
def _accounts(context: typer.Context) -> Iterator["Accounts"]:
    """Open the accounts in a transaction, so that a change commits with its audit entry."""
    from dds_pipelines.web.access.accounts import Accounts

    with invocation(context).project_folder.connect() as connection, connection.transaction():
        yield Accounts(connection)


def _new_password(from_stdin: bool) -> str:
    from dds_pipelines.web.access.passwords import random_password

    if not from_stdin:
        return random_password()
    return getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n")


def _password_note(shown: str | None) -> str:
    return f"\nPassword, shown only this once: {shown}" if shown else ""


def _summary(account: Account) -> dict[str, Any]:
    login = {"single_sign_on": account.single_sign_on, "last_login_at": account.last_login_at}
    return {"email": account.email} | asdict(account.rights) | login
