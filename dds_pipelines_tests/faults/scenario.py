"""What all scenarios share: a small project, the command that is struck, and the rules for runs."""

import io
import json
import os
import signal
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from multiprocessing.connection import wait

from dds_pipelines.cli.main import run
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.faults import forking
from dds_pipelines_tests.faults.kinds import within
from dds_pipelines_tests.stalling import Relay

_HANG_SECONDS = 45


class Scenario(SampleProject):
    """A subclass prepares the work for `command`, and judges the data by a model of its own.

    It has `prepare`, `change`, `judge`, which must hold after any fault, and `recover`, which
    does what the manual says and then demands the whole result.
    """

    command = ()
    can_succeed = True
    # The kinds of fault that mean nothing here.
    spared = ()

    def __init__(self, root, server, random, fixture):
        super().__init__(root, server.new_database("migrated"))
        self.server, self.random, self.fixture = server, random, fixture
        self.relays, self.processes, self.log = {}, [], root / "commands.log"
        self.cleanup = ExitStack()
        self.cleanup.callback(lambda: server.drop(self.url))
        self.cleanup.callback(self._kill)
        self.relayed("platform", self.url)
        self.database = None
        self._earlier_runs = None

    def relayed(self, peer, url):
        """The URL by which the commands reach that peer."""
        self.relays[peer] = self.cleanup.enter_context(Relay(url))
        return self.relays[peer].url

    def sql(self, query, parameters=None):
        cursor = self._connection().execute(query, parameters)
        return cursor.fetchall() if cursor.description is not None else None

    def dds(self, *arguments, succeeds=True):
        """The answer of a command that no fault strikes."""
        with redirect_stdout(io.StringIO()) as out, self.log.open("a") as log, redirect_stderr(log):
            print("$ dds", *arguments, file=log)
            code = run(["--project", str(self.root), "--json", *arguments])
        assert succeeds in (None, code == 0), f"dds {' '.join(arguments)}: {out.getvalue()}"
        return json.loads(out.getvalue())

    def start(self, is_impatient=False):
        if self._earlier_runs is None:
            [(self._earlier_runs,)] = self.sql("SELECT coalesce(max(id), 0) FROM dds.runs")
        arguments = ["--project", str(self.root), *self.command]
        variables = {"DDS_DATABASE_URL": self.relays["platform"].url}
        self.processes.append(forking.start(arguments, variables, self.log, is_impatient))
        return self.processes[-1]

    def has_ended(self, process=None):
        within(5, lambda: self.processes)
        return bool(wait([(process or self.processes[0]).sentinel], 0))

    def await_end(self):
        for process in self.processes:
            process.join(_HANG_SECONDS)
            if process.exitcode is None:
                # It writes its stack to the log.
                os.kill(process.pid, signal.SIGUSR1)
                process.join(1)
                raise AssertionError("the command hangs")

    def await_quiet(self):
        """The server takes a moment to notice that a client is gone."""
        for relay in self.relays.values():
            relay.cut()
        self._connection().close()
        others = """SELECT FROM pg_stat_activity WHERE datname = current_database()
                    AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        assert within(20, lambda: not self.sql(others)), "a session outlives its command"

    def runs(self):
        """Those since the struck command started, oldest first."""
        runs = Ledger(self._connection()).find()
        return sorted((r for r in runs if r.id > self._earlier_runs), key=lambda r: r.id)

    def health(self):
        [job] = self.dds("status", succeeds=None)["jobs"]
        assert "running" not in [run.state for run in self.runs()]
        return job["state"]

    @property
    def has_exited_well(self):
        return any(process.exitcode == 0 for process in self.processes)

    def check_nothing_is_left_over(self):
        files = [path.relative_to(self.root) for path in self.root.rglob("*") if path.is_file()]
        assert [file for file in files if _is_temporary(file)] == []

    def story(self):
        """For the report of a failure."""
        codes = [process.exitcode for process in self.processes]
        return f"Exit codes: {codes}\n{self.log.read_text() if self.log.exists() else ''}"

    def _connection(self):
        if self.database is None or self.database.closed:
            self.database = self.cleanup.enter_context(connect(self.url))
        return self.database

    def _kill(self):
        for process in self.processes:
            process.kill()
            process.join()
            process.close()


def _is_temporary(file):
    is_draft = file.suffix in (".part", ".tmp") or file.name.startswith(".draft")
    return is_draft or file.parts[:2] in (("var", "tmp"), ("var", "imports"))
