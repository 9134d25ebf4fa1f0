"""One status report per finished run or batch.

The ledger is the outbox: a run stays unreported until a server has taken its report.
"""

import logging
import re
import smtplib
import ssl
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from email import policy
from email.message import EmailMessage
from email.utils import format_datetime

from dds_pipelines.config.home import Home
from dds_pipelines.core.errors import DdsError, describe
from dds_pipelines.runs.heartbeats import MAIL, beat
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State
from dds_pipelines.storage.connections import try_lock
from dds_pipelines.storage.durable import put_in_place

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_MOST_RUNS_LISTED = 400
_MOST_WARNINGS_LISTED = 20
_REFUSALS = (smtplib.SMTPRecipientsRefused, smtplib.SMTPSenderRefused, smtplib.SMTPDataError)
# The rest of 5.1.x may be about the sender, and a plain 550 about our login.
_WRONG_RECIPIENT = re.compile(rb"5\.1\.(1|2|3|6|10)\b")
_TOO_LARGE = 552
_UNREPORTED = """
    reported_at IS NULL AND notify <> '{}' AND finished_at IS NOT NULL
    AND (batch IS NULL OR batch NOT IN (
        SELECT batch FROM dds.runs WHERE finished_at IS NULL AND batch IS NOT NULL))
    ORDER BY id"""


def run_url(home: Home, run_id: int) -> str:
    return f"{home.base_url}/dds/runs/{run_id}"


def send_reports(home: Home, ledger: Ledger, now: datetime) -> None:
    """Send what is due. Trouble with mail is noted and never raised."""
    waiting: dict[object, list[Run]] = {}
    for run in ledger.select(_UNREPORTED):
        waiting.setdefault(run.batch or run.id, []).append(run)
    if not waiting:
        return
    problem = None
    try:
        with _transport(home) as send:
            for runs in waiting.values():
                problem = _send_once(home, ledger, runs, send, now) or problem
    except (OSError, DdsError) as error:
        problem = f"Status reports will be sent later: {describe(error)}"
    if problem:
        log.warning("%s", problem)
    beat(ledger.connection, MAIL, now, problem)


def _send_once(
    home: Home,
    ledger: Ledger,
    runs: Sequence[Run],
    send: Callable[[EmailMessage], object],
    now: datetime,
) -> str | None:
    ids = [run.id for run in runs]
    try:
        with ledger.connection.transaction():
            is_ours = try_lock(ledger.connection, "report", ids[0]) and ledger.update(
                "reported_at = %s", "id = ANY(%s) AND reported_at IS NULL", [now, ids]
            )
            if is_ours and (refused := send(compose(home, runs, now))):
                return f"The report on run {ids[0]} did not reach everyone: {refused}"
    except _REFUSALS as error:
        # One report that the server will not take must not hold back the others.
        if _is_final(error):
            ledger.update("reported_at = %s", "id = ANY(%s)", [now, ids])
        return f"The mail server refused the report on run {ids[0]}: {describe(error)}"
    return None


def _is_final(refusal: smtplib.SMTPRecipientsRefused | smtplib.SMTPResponseException) -> bool:
    """Whether the report itself is at fault, and not our sender or login, which can be mended."""
    if isinstance(refusal, smtplib.SMTPRecipientsRefused):
        return all(_WRONG_RECIPIENT.match(text) for _, text in refusal.recipients.values())
    if isinstance(refusal, smtplib.SMTPSenderRefused):
        # The size is announced together with the sender.
        return refusal.smtp_code == _TOO_LARGE
    return refusal.smtp_code >= 500


def compose(home: Home, runs: Sequence[Run], now: datetime) -> EmailMessage:
    first = runs[0]
    if len(runs) == 1:
        subject = f"{first.state.capitalize()}: {first.title}"
    else:
        counts = ", ".join(f"{n} {state}" for state, n in Counter(r.state for r in runs).items())
        subject = f"{first.trigger.capitalize()} of {first.job}: {counts}"
    worst_first = sorted(runs, key=lambda run: run.state is State.SUCCESS)
    parts = [_describe_run(home, run) for run in worst_first[:_MOST_RUNS_LISTED]]
    if len(runs) > _MOST_RUNS_LISTED:
        parts.append(f"... and {len(runs) - _MOST_RUNS_LISTED} more runs.")
    sender = home.settings.mail.sender
    # Folding would split the subject and the links, which people copy and scripts read.
    message = EmailMessage(policy.default.clone(max_line_length=998))
    message["Subject"] = " ".join(f"[dds] {subject}".split())
    message["From"], message["To"] = sender, ", ".join(first.notify)
    message["Date"] = format_datetime(now)
    # Stable, so that mail programs drop the copy that a crash right after sending would cause.
    stamp = f"{first.created_at:%Y%m%d%H%M%S%f}"
    message["Message-ID"] = f"<{stamp}-run-{first.id}@{sender.partition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    text = "\n\n".join(parts) + "\n"
    message.set_content(text, cte=None if text.isascii() else "quoted-printable")
    return message


def _describe_run(home: Home, run: Run) -> str:
    lines = [run.title, f"State: {run.state} after {run.attempt} attempt(s)"]
    if run.error:
        lines.append(f"Error: {run.error}")
    lines += run.report
    lines += [f"Warning: {warning}" for warning in run.warnings[:_MOST_WARNINGS_LISTED]]
    return "\n".join([*lines, f"Details: {run_url(home, run.id)}"])


@contextmanager
def _transport(home: Home) -> Iterator[Callable[[EmailMessage], object]]:
    if home.settings.mail.host:
        with mail_server(home) as server:
            yield server.send_message
        return

    def write(message: EmailMessage) -> None:
        name = message["Message-ID"].strip("<>").partition("@")[0]
        draft = home.private_folder("mail") / f".{name}"
        draft.write_bytes(bytes(message))
        put_in_place(draft, draft.with_name(f"{name}.eml"))

    yield write


@contextmanager
def mail_server(home: Home) -> Iterator[smtplib.SMTP]:
    """The configured server, encrypted and logged in."""
    mail = home.settings.mail
    tls = ssl.create_default_context(cafile=mail.ca_file and home.path(mail.ca_file))
    host = mail.host or ""
    with (
        smtplib.SMTP_SSL(host, mail.port, timeout=_TIMEOUT_SECONDS, context=tls)
        if mail.security == "tls"
        else smtplib.SMTP(host, mail.port, timeout=_TIMEOUT_SECONDS)
    ) as server:
        if mail.security == "starttls":
            server.starttls(context=tls)
        if mail.username:
            password = mail.password.get_secret_value() if mail.password else ""
            if not (mail.username + password).isascii():
                raise smtplib.SMTPException("The mail login may hold ASCII characters only.")
            server.login(mail.username, password)
        yield server
