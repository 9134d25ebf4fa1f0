"""One status report per finished run or batch.

The ledger is the outbox: a run stays unreported until a server has taken its report.
"""

import logging
import math
import re
import smtplib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from email import policy
from email.message import EmailMessage
from email.utils import format_datetime
from functools import partial
from typing import TypeAlias, cast

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, describe
from dds_pipelines.runs.clearance import Classifier, Disclosure, audience_of
from dds_pipelines.runs.heartbeats import MAIL, Heartbeat, beat, heartbeats
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State
from dds_pipelines.runs.run_table import select_runs, update_runs
from dds_pipelines.runs.smtp import Unconfirmed, mail_server
from dds_pipelines.storage.connections import Connection, try_lock
from dds_pipelines.storage.durable import put_in_place

log = logging.getLogger(__name__)

_Composer: TypeAlias = Callable[[Sequence[Run]], EmailMessage]

_GIVE_UP_AFTER = timedelta(days=5)
# Servers slow down, and then ban, a client whose mail they keep refusing.
_MOST_REPEATED_REFUSALS = 5
_MOST_RUNS_LISTED = 400
_MOST_WARNINGS_LISTED = 20
# The rest of 5.1.x may be about the sender, and a plain 550 about our login.
_WRONG_RECIPIENT = re.compile(rb"5\.1\.(1|2|3|6|10)\b")
# Size or content, or a 552 that gives no other reason. Microsoft 365 refuses a wrong sender only
# after the message, so the moment of a refusal says nothing.
_WRONG_MESSAGE = re.compile(rb"5\d\d 5\.(2\.3|3\.4|6\.\d+)\b|552 (?!\d\.\d)")
# With a run's id, it names the heartbeat that holds the latest failed try of its report.
_TRIED = f"{MAIL}:"
_UNREPORTED = """
    reported_at IS NULL AND notify <> '{}' AND finished_at IS NOT NULL
    AND (batch IS NULL OR batch NOT IN (
        SELECT batch FROM dds.runs WHERE finished_at IS NULL AND batch IS NOT NULL))
    ORDER BY id"""


def run_url(project_folder: ProjectFolder, run_id: int) -> str:
    """Return the URL of a run's page."""
    return f"{project_folder.base_url}/dds/runs/{run_id}"


def send_reports(
    project_folder: ProjectFolder,
    ledger: Ledger,
    now: datetime,
    deadline: float = math.inf,
    classifier: Classifier | None = None,
) -> None:
    """Send what is due. Trouble with mail is noted and never raised.

    No further report is begun once `time.monotonic()` has passed the deadline. Without a
    classifier, exports count as strictly confidential.
    """
    waiting: dict[object, list[Run]] = {}
    for run in select_runs(ledger.connection, _UNREPORTED):
        waiting.setdefault(run.batch or run.id, []).append(run)
    if not waiting:
        return
    problem = None
    compose = partial(_compose, project_folder, ledger.connection, classifier, now)
    try:
        for trouble in _send_in_turn(
            project_folder, ledger, list(waiting.values()), compose, now, deadline
        ):
            problem = trouble
    except (OSError, DdsError) as error:
        problem = f"Status reports will be sent later: {describe(error)}"
    if problem:
        log.warning("%s", problem)
    beat(ledger.connection, MAIL, now, problem)
    ledger.connection.execute(
        """DELETE FROM dds.heartbeats WHERE starts_with(name, %(tried)s) AND name NOT IN (
               SELECT %(tried)s || id FROM dds.runs
               WHERE reported_at IS NULL AND notify <> '{}')""",
        {"tried": _TRIED},
    )


def _send_in_turn(
    project_folder: ProjectFolder,
    ledger: Ledger,
    reports: Sequence[Sequence[Run]],
    compose: _Composer,
    now: datetime,
    deadline: float,
) -> Iterator[str]:
    """Send new reports, then those tried longest ago, and yield each problem."""
    beats = heartbeats(ledger.connection)
    tries = [(runs, beats.get(f"{_TRIED}{runs[0].id}")) for runs in reports]
    queue = deque(sorted(tries, key=lambda entry: entry[1].at.timestamp() if entry[1] else 0))
    repeated = 0
    while queue:
        with _transport(project_folder) as send:
            is_refused = False
            # Servers hang up after some refusals, so each is followed by a new connection.
            while queue and not is_refused:
                runs, earlier = queue.popleft()
                try:
                    if missed := _send_once(ledger, runs, compose, send, now):
                        yield f"The report on run {runs[0].id} did not reach everyone: {missed}"
                except smtplib.SMTPException as error:
                    yield _note_failure(ledger, runs, error, earlier, now)
                    if isinstance(error, smtplib.SMTPServerDisconnected):
                        return
                    is_refused, repeated = True, repeated + bool(earlier)
                if repeated == _MOST_REPEATED_REFUSALS or time.monotonic() > deadline:
                    return


def _send_once(
    ledger: Ledger,
    runs: Sequence[Run],
    compose: _Composer,
    send: Callable[[EmailMessage], object],
    now: datetime,
) -> object:
    """Send a report, and return the addresses that were refused beside accepted ones."""
    ids = [run.id for run in runs]
    with ledger.connection.transaction():
        is_ours = try_lock(ledger.connection, "report", ids[0]) and update_runs(
            ledger.connection,
            "reported_at = %s",
            "id = ANY(%s) AND reported_at IS NULL",
            [now, ids],
        )
        return is_ours and send(compose(runs))


def _note_failure(
    ledger: Ledger,
    runs: Sequence[Run],
    error: smtplib.SMTPException,
    earlier: Heartbeat | None,
    now: datetime,
) -> str:
    ids = [run.id for run in runs]
    if isinstance(error, Unconfirmed):
        problem = f"The mail server did not confirm the report on run {ids[0]} in time."
        # It has most likely arrived, and would arrive again with each try.
        is_final = earlier is not None and earlier.problem == problem
    else:
        problem = f"The mail server refused the report on run {ids[0]}: {describe(error)}"
        is_old = now - max(run.finished_at or now for run in runs) > _GIVE_UP_AFTER
        is_final = _is_final(error) or (is_old and earlier is not None)
    if is_final:
        update_runs(ledger.connection, "reported_at = %s", "id = ANY(%s)", [now, ids])
        log.error("The report on run %d is given up. %s", ids[0], problem)
    else:
        beat(ledger.connection, f"{_TRIED}{ids[0]}", now, problem)
    return problem


def _is_final(refusal: smtplib.SMTPException) -> bool:
    """Whether the report itself is at fault, and not our sender or login, which can be mended."""
    if isinstance(refusal, smtplib.SMTPRecipientsRefused):
        return all(_WRONG_RECIPIENT.match(text) for _, text in refusal.recipients.values())
    # The size is announced together with the sender.
    if isinstance(refusal, smtplib.SMTPSenderRefused | smtplib.SMTPDataError):
        reply = b"%d %b" % (refusal.smtp_code, cast(bytes, refusal.smtp_error))
        return bool(_WRONG_MESSAGE.match(reply))
    return False


def _compose(
    project_folder: ProjectFolder,
    connection: Connection,
    classifier: Classifier | None,
    now: datetime,
    runs: Sequence[Run],
) -> EmailMessage:
    first = runs[0]
    if len(runs) == 1:
        subject = f"{_outcome(first).capitalize()}: {first.title}"
    else:
        counts = ", ".join(f"{n} {state}" for state, n in Counter(map(_outcome, runs)).items())
        subject = f"{first.trigger.capitalize()} of {first.job}: {counts}"
    worst_first = sorted(runs, key=lambda run: (run.state is State.SUCCESS, _is_whole(run)))
    audience = audience_of(connection, first.notify)
    parts = [
        _describe_run(project_folder, run, Disclosure(run, audience, classifier))
        for run in worst_first[:_MOST_RUNS_LISTED]
    ]
    if len(runs) > _MOST_RUNS_LISTED:
        parts.append(f"... and {len(runs) - _MOST_RUNS_LISTED} more runs.")
    sender = project_folder.settings.mail.sender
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


def _is_whole(run: Run) -> bool:
    return not run.result.get("incomplete")


def _outcome(run: Run) -> str:
    """The run's state, except that a success with gaps is called incomplete."""
    return run.state if run.state is not State.SUCCESS or _is_whole(run) else "incomplete"


def _describe_run(project_folder: ProjectFolder, run: Run, shown: Disclosure) -> str:
    attempts = "1 attempt" if run.attempt == 1 else f"{run.attempt} attempts"
    lines = [run.title, f"State: {_outcome(run)} after {attempts}"]
    if run.error:
        lines.append(f"Error: {shown.error}")
    lines += [line for line in run.report if line != run.error]
    lines += [f"Warning: {warning}" for warning in shown.warnings[:_MOST_WARNINGS_LISTED]]
    if run.warnings and not shown.warnings:
        lines.append(f"Warnings: {len(run.warnings)}. They may quote data, so see the details.")
    return "\n".join([*lines, f"Details: {run_url(project_folder, run.id)}"])


@contextmanager
def _transport(project_folder: ProjectFolder) -> Iterator[Callable[[EmailMessage], object]]:
    if project_folder.settings.mail.host:
        with mail_server(project_folder) as server:
            yield server.send_message
        return

    def write(message: EmailMessage) -> None:
        name = message["Message-ID"].strip("<>").partition("@")[0]
        draft = project_folder.private_folder("mail") / f".{name}"
        draft.write_bytes(bytes(message))
        put_in_place(draft, draft.with_name(f"{name}.eml"))

    yield write
