"""Tells each channel once when a job has failed, is overdue, or has recovered.

An alert leaves the platform, so it holds names and states only.
"""

from collections.abc import Mapping
from datetime import datetime

from dds_pipelines.core.errors import DdsError, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.health.rules import JobHealth, assess
from dds_pipelines.project import Project
from dds_pipelines.runs.channels import open_channel
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.heartbeats import beat, forget, heartbeats
from dds_pipelines.runs.model import State
from dds_pipelines.storage.connections import Connection, try_lock

_HEARTBEAT = "alerts"
_MOST_LISTED = 30
_FAILED, _OVERDUE, _RECOVERED = "has failed", "is overdue", "has recovered"
# An old failure stands, but later work has succeeded. It is no news, and the next failure is.
_FAILED_EARLIER = "has failed earlier"


def send_alerts(project: Project, connection: Connection, now: datetime) -> None:
    """Send each channel what has changed since it was last told. Trouble is noted, not raised."""
    problem = None
    try:
        channels = project.project_folder.settings.alerts
    except DdsError:
        return
    health = assess(project, now) if channels else None
    if health and health.database_up:
        states = {f"{job.flow} {job.name}": _state(job) for job in health.jobs}
        link = f"{project.project_folder.base_url}/dds/"
        for name, url in channels.items():
            try:
                with connection.transaction():
                    if news := _take_news(connection, name, states, now):
                        open_channel(url)(*_message(news, link))
            except DdsError as error:
                problem = f'Alerts for "{name}" will be sent later. {describe(error)}'
    beat(connection, _HEARTBEAT, now, problem)


def _state(job: JobHealth) -> str | None:
    if job.level is not Level.FAILED:
        return _OVERDUE if job.level is Level.OVERDUE else None
    failures = [concern for concern in job.concerns if concern.level is Level.FAILED]
    has_succeeded = job.latest and job.latest.state is State.SUCCESS
    return _FAILED_EARLIER if has_succeeded and all(c.run_ids for c in failures) else _FAILED


def _take_news(
    connection: Connection, channel: str, states: Mapping[str, str | None], now: datetime
) -> dict[str, str]:
    """What the channel has not heard yet, by job. It counts as told after the commit."""
    if not try_lock(connection, "alerts", channel):
        return {}
    prefix = f"alerted:{channel}:"
    told = {n: b.problem for n, b in heartbeats(connection).items() if n.startswith(prefix)}
    news = {}
    for job, state in states.items():
        before = told.pop(prefix + job, None)
        if state == before:
            continue
        beat(connection, prefix + job, now, state)
        if state != _FAILED_EARLIER:
            news[job] = state or _RECOVERED
        elif before != _FAILED:
            news[job] = _FAILED
    forget(connection, told)
    return news


def _message(news: Mapping[str, str], link: str) -> tuple[str, str, bool]:
    lines = [f"The {job} {state}." for job, state in news.items()]
    title = lines[0] if len(lines) == 1 else f"{counted(len(lines), 'job')} have changed state."
    if lines[_MOST_LISTED:]:
        lines[_MOST_LISTED:] = [f"... and {len(lines) - _MOST_LISTED} more."]
    return f"[dds] {title}", "\n".join([*lines, link]), set(news.values()) != {_RECOVERED}
