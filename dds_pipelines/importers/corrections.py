"""Undoing a delivery and adopting a table. Each is one transaction, and one run in the ledger."""

from collections.abc import Callable
from dataclasses import replace

from dds_pipelines.core.calendars import format_time
from dds_pipelines.core.errors import UsageError
from dds_pipelines.importers.delivery import acceptances
from dds_pipelines.importers.engine import set_up_session, sql_errors_explained
from dds_pipelines.importers.history.stops import forget_stop
from dds_pipelines.importers.history.table import History
from dds_pipelines.importers.history.undo import undo
from dds_pipelines.importers.importer import FLOW_NAME, Importer, mark_handled
from dds_pipelines.importers.queries import HistoryReader
from dds_pipelines.importers.run import sole_writer
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.model import Claim, Outcome, Run, State
from dds_pipelines.runs.worker import Worker
from dds_pipelines.storage.connections import Connection

Correction = Callable[[Connection, Attempt], Outcome]


def undo_delivery(importer: Importer, run_id: int, user: str) -> Run:
    """Take back the delivery that this run imported, which must be the last one."""

    def take_back(connection: Connection, attempt: Attempt) -> Outcome:
        last = HistoryReader(connection, importer).last_delivery()
        if last is None or last.load.run_id != run_id:
            raise UsageError("Another import or undo has come in between, so nothing was undone.")
        now = attempt.run.started_at or attempt.run.created_at
        for table, load in last.loads.items():
            history = History.find(connection, importer.schema, table, is_dry_run=False)
            history.create_indexes()
            undo(history, load, now, user, importer.scratch_folder)
            forget_stop(history)
        date = format_time(last.load.valid_from, importer.zone)
        result = {"undone_run": run_id, "rewritten": list(last.loads)}
        return Outcome(result=result, report=[f"{last.load.name}, valid from {date}, is undone."])

    with importer.project_folder.connect() as connection:
        deliveries = HistoryReader(connection, importer).deliveries()
    name = next((one.load.name for one in deliveries if one.load.run_id == run_id), str(run_id))
    return run_correction(importer, "undo", name, user, take_back)


def run_correction(
    importer: Importer, action: str, subject: str, user: str, correction: Correction
) -> Run:
    """Carry out a correction as the only writer, and record it with its data."""
    claim = Claim(
        flow=FLOW_NAME,
        job=importer.id,
        trigger="adhoc",
        title=f"{importer.name} {action} {subject}",
        parameters={"delivery": subject, "mode": action},
        requested_by=user,
    )
    with sole_writer(importer) as connection, Worker(importer.project_folder) as worker:

        def work(attempt: Attempt) -> Outcome:
            with attempt.on_cancel(connection.cancel_safe), sql_errors_explained(subject, attempt):
                set_up_session(connection)
                with connection.transaction():
                    outcome = correction(connection, attempt)
                    outcome = replace(outcome, result={"delivery": subject, **outcome.result})
                    acceptances.withdraw_all(connection, importer.name)
                    attempt.succeed(connection, outcome)
            return outcome

        (run,) = worker.claim([claim])
        run = worker.attempt(run, work, importer.config_hash)
        if run.state is State.FAILED:
            # It has changed nothing, and its user sees the error, so the importer is still healthy.
            mark_handled(worker.ledger, [run], worker.clock())
        return run
