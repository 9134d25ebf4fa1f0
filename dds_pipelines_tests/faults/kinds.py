"""The kinds of fault. Each gets a scenario at work and the message that is held up for it.

It returns, once its cause has passed, whether it has struck.
"""

import os
import signal
import time
from concurrent.futures import wait
from contextlib import suppress

import psutil
import psycopg

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.waiting import in_background
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.storage.connections import connect

# Longer than an impatient command waits.
TOO_LONG_SECONDS = 2.5
_WAITING = "SELECT FROM pg_locks WHERE NOT granted"


def within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(value)


def send(scenario, number):
    with suppress(ProcessLookupError):
        if not scenario.has_ended():
            os.kill(scenario.processes[0].pid, number)
            return True
    return False


def kill(scenario, message):
    return send(scenario, signal.SIGKILL)


def terminate(scenario, message):
    has_struck = send(scenario, signal.SIGTERM)
    time.sleep(scenario.random.uniform(0, 0.4))
    return has_struck


def cancel(scenario, message):
    """The message waits long enough for the worker to notice, or does not."""
    with connect(scenario.url) as connection:
        ids = [run.id for run in scenario.runs() if not run.finished_at]
        cancelling = in_background(lambda: Ledger(connection).cancel_all(ids, utc_now()))
        wait([cancelling], 0.5)
        time.sleep(scenario.random.choice([0, 0.5]))
        message.released.set()
        cancelling.result()
    return any(run.cancel_requested for run in scenario.runs())


def cut(scenario, message):
    message.pass_on(scenario.random.choice([0, 0.5]))
    message.link.cut()
    return not scenario.has_ended()


def outage(scenario, message):
    """All connections to that peer are cut, and new ones are refused for a while."""
    relay, has_struck = message.link.relay, not scenario.has_ended()
    relay.refuses = True
    relay.cut()
    within(scenario.random.uniform(0.1, 1), scenario.has_ended)
    relay.refuses = False
    return has_struck


def stall(scenario, message):
    """For good: neither end learns when the other hangs up."""
    message.pass_on(scenario.random.choice([0, 0.5]))
    message.link.is_stalled = True
    return not scenario.has_ended()


def delay(scenario, message):
    """The message arrives after its sender has given up."""
    has_struck = not scenario.has_ended()
    within(TOO_LONG_SECONDS, scenario.has_ended)
    return has_struck


def lock(scenario, message):
    """Another program locks those tables of a schema that are free. Someone must wait for it."""
    tables = """SELECT array_agg(format('%I.%I', schemaname, tablename)) FROM pg_tables
                WHERE schemaname !~ '^(pg_|information)' GROUP BY schemaname ORDER BY schemaname"""
    with psycopg.connect(scenario.url, application_name="report") as other:
        for table in scenario.random.choice(other.execute(tables).fetchall())[0]:
            with suppress(psycopg.errors.LockNotAvailable), other.transaction():
                other.execute(f"LOCK {table} NOWAIT")
        message.released.set()
        blocked = f"{_WAITING} AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        within(10, lambda: other.execute(blocked).rowcount or scenario.has_ended())
        has_struck = other.execute(blocked).rowcount > 0
        within(TOO_LONG_SECONDS, scenario.has_ended)
    return has_struck


def restart(scenario, message):
    """PostgreSQL shuts down, or crashes. It holds the ledger, the results and most sources."""
    cluster, has_struck = scenario.server.cluster, not scenario.has_ended()
    server = psutil.Process(int((cluster.data / "postmaster.pid").read_text().split()[0]))
    server.send_signal(scenario.random.choice([signal.SIGINT, signal.SIGQUIT]))
    message.released.set()
    within(60, lambda: not server.is_running())
    scenario.server.admin.close()
    scenario.server.admin = connect(cluster.acquire())
    return has_struck


def change(scenario, message):
    scenario.change()
    return not scenario.has_ended()


def twice(scenario, message):
    """The same command starts again, and gets as far as it can before the first goes on."""
    if scenario.random.random() < 0.5:
        scenario.change()
    has_struck = not scenario.has_ended()
    _overtake(scenario)
    return has_struck


def suspend(scenario, message):
    """The process sleeps and loses its locks. It wakes when a successor has done newer work."""
    if not send(scenario, signal.SIGSTOP):
        return False
    try:
        scenario.relays["platform"].cut()
        scenario.change()
        _overtake(scenario)
    finally:
        send(scenario, signal.SIGCONT)
    return True


def _overtake(scenario):
    rival = scenario.start()
    with connect(scenario.url) as watcher:
        within(3, lambda: scenario.has_ended(rival) or watcher.execute(_WAITING).rowcount)


KINDS = (kill, cut, twice, stall, cancel, restart, change, lock, suspend, outage, terminate, delay)
# Under these, the command's time limits are seconds and not minutes.
SLOW_KINDS = (stall, delay, lock)
