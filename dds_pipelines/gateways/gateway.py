"""A gateway as the platform sees it, and the requests that its runs carry out."""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim
from pydantic import SecretStr

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.secrets import redact
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.concerns import (
    Trouble,
    ask_target,
    copy_concerns,
    inventory_concerns,
    read_troubles,
)
from dds_pipelines.gateways.config.selection import ALL, NONE, Select, Selection, TenantYear
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.sources.context import connect_to_target
from dds_pipelines.gateways.sources.model import Table, Tenant
from dds_pipelines.gateways.staging.names import digest
from dds_pipelines.gateways.staging.state import StagingState
from dds_pipelines.gateways.staging.state_schema import has_state
from dds_pipelines.gateways.verify.stored_reports import StoredReports
from dds_pipelines.runs.flow import Concern, Level, Schedule
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Claim, Run
from dds_pipelines.runs.retry import NO_RETRY
from dds_pipelines.storage.connections import Connection, lock

if TYPE_CHECKING:
    from dds_pipelines.gateways.copies.state import CopyStatus

FLOW_NAME = "gateway"
_GRACE = timedelta(hours=1)
_LOGIN = re.compile(r"(?<=://)[^/]*@|[?&](password|pwd|user)=[^&]*", re.IGNORECASE)


@dataclass(frozen=True)
class RefreshRequest:
    """What a run is to do. It is stored with the run, so every attempt does the same."""

    select: Select = field(default_factory=Select)
    force: bool = False
    # Narrow the selection to these tenant-years and tables.
    only: frozenset[TenantYear] | None = None
    tables: Sequence[str] = ()
    parallel: int | None = None
    # Given only to TRUNCATE first: the other DatenquellenIDs whose rows may go.
    truncate: Sequence[int] | None = None
    # The tables that may lose most of their rows in this run, or `all`.
    accept_loss: Sequence[str] = ()
    # Compare every value instead of loading.
    verify: bool = False

    @classmethod
    def of(cls, run: Run) -> Self:
        stored = dict(run.parameters)
        stored["select"] = Select.model_validate(stored["select"])
        if stored["only"] is not None:
            stored["only"] = frozenset(TenantYear(*key) for key in stored["only"])
        return cls(**stored)

    def parameters(self) -> dict[str, Any]:
        only = self.only and sorted(self.only, key=lambda key: key.order)
        return vars(self) | {"select": self.select.model_dump(), "only": only}

    def covers(self, other: "RefreshRequest") -> bool:
        """Whether it surely chooses all that the other does."""
        has_tables = not self.tables or {*self.tables} >= {*(other.tables or ALL)}
        has_keys = self.only is None or (other.only is not None and self.only >= other.only)
        ours, theirs = dict(self.select), dict(other.select)
        return (
            has_tables
            and has_keys
            and all(
                (ours[kind] == ALL or {*ours[kind]} >= {*theirs[kind]})
                and {*ours[f"exclude_{kind}"]} <= {*theirs[f"exclude_{kind}"]}
                for kind in ("tenants", "fiscal_years", "datasets")
            )
        )

    def narrowed(self, keys: Collection[TenantYear]) -> "RefreshRequest":
        tenants = sorted({key.tenant or NONE for key in keys})
        years = sorted({NONE if key.year is None else str(key.year) for key in keys})
        if not all(year == NONE or (year.isdigit() and len(year) < 5) for year in years):
            years = ["all"]
        select = self.select.overridden(tenants=tenants, fiscal_years=years)
        return replace(self, select=select, only=frozenset(keys))

    def __str__(self) -> str:
        many = self.only is not None and len(self.only) > 1
        what = f"{len(self.only or ())} tenant-years" if many else str(self.select)
        parts = [f"verify {what}" if self.verify else what]
        parts += [counted(len(self.tables), "table")] if self.tables[1:] else self.tables
        parts += [f"accepting losses in {', '.join(self.accept_loss)}"] if self.accept_loss else []
        return "; ".join(
            parts + ["forced"] * self.force + ["truncate"] * (self.truncate is not None)
        )


@dataclass(frozen=True)
class Gateway:
    """One gateway file, with its schedules, its target and its health."""

    project_folder: ProjectFolder
    name: str
    path: Path
    spec: GatewaySpec
    flow = FLOW_NAME

    @property
    def id(self) -> str:
        return self.spec.id or self.name

    @property
    def file(self) -> str:
        return self.project_folder.label(self.path)

    @property
    def config_hash(self) -> str:
        return self.project_folder.loaded_hash(self.path)

    @property
    def health_check(self) -> bool:
        return self.spec.health_check

    @property
    def schema(self) -> str:
        return self.spec.target.schema_name

    @property
    def timezone(self) -> str:
        return self.spec.timezone or self.project_folder.settings.timezone

    @property
    def target_identity(self) -> tuple[str, str]:
        """Equal for gateways that surely share their staging tables."""
        url = self.spec.target.url
        return _without_login(url) if url else "", self.schema

    @property
    def source_identity(self) -> str:
        """Where the source is, whatever the login."""
        return digest(self.spec.source.kind, *self._source_places)

    @property
    def source_label(self) -> str:
        """Where the source is, for people. A URL's parameters may hold secrets."""
        places = ", ".join(place.partition("?")[0] for place in self._source_places)
        return redact(f"{places} ({self.spec.source.kind})")

    @property
    def _source_places(self) -> list[str]:
        places = [getattr(self.spec.source, name, None) for name in ("url", "path", "schema_name")]
        places += getattr(self.spec.tenants, "databases", {}).values() if not any(places) else []
        return [_without_login(place) for place in places if place]

    def connect(self) -> Connection:
        return connect_to_target(self.project_folder, self.spec)

    def state(self, target: Connection) -> StagingState:
        return StagingState(target, self.schema, self.spec.source_id, self.id)

    def reopen_command(self, key: TenantYear) -> str:
        """The command that reopens just this tenant-year, or without a year all of the tenant's."""
        command = f"dds gateway reopen {self.name} --year {key.year or 'all'}"
        is_split = key.tenant or self.known_tenants()
        return f"{command} --tenant {shlex.quote(key.tenant or NONE)}" if is_split else command

    def known_tenants(self) -> list[Tenant]:
        with self.connect() as target:
            return self.state(target).tenants() if has_state(target, self.schema) else []

    def selection(self, select: Select, only: frozenset[TenantYear] | None = None) -> Selection:
        today = utc_now().astimezone(ZoneInfo(self.timezone)).date()
        starts = self.spec.tenants.fiscal_year_starts
        return Selection(select, today, self.spec.fiscal_year_start, starts, only)

    # The tables that patterns and connectors bring are known only after a look at the source.

    def known_tables(self) -> list[Table]:
        """The tables of the config and of the last look at the source, without columns."""
        try:
            found = [Table(*entry) for entry in json.loads(self._tables_file.read_text("utf-8"))]
        except (OSError, ValueError):
            found = []
        return list({t.name: t for t in (*found, *self.spec.declared_tables())}.values())

    def remember_tables(self, tables: Iterable[Table]) -> None:
        declared = {table.name for table in self.spec.declared_tables()}
        entries = [
            [t.name, t.dataset, t.by_tenant, t.by_year] for t in tables if t.name not in declared
        ]
        text, path = json.dumps(entries), self._tables_file
        if text != (path.read_text("utf-8") if path.exists() else "[]"):
            draft = (
                self.project_folder.private_folder("definitions") / f".{path.name}.{os.getpid()}"
            )
            draft.write_text(text, "utf-8")
            draft.replace(path)

    @property
    def _tables_file(self) -> Path:
        return self.project_folder.root / "var" / "definitions" / f"gateway-{digest(self.id)}.json"

    # The reports of verifications

    def report_file(self, run_id: int) -> Path:
        return self._reports.of_run(run_id)

    def forget_values(self) -> None:
        """Remove the texts of past runs that may quote values, since some have become private."""
        self._reports.remove()
        with self.project_folder.connect() as platform:
            Ledger(platform).forget_quotes(FLOW_NAME, self.id)

    @property
    def _reports(self) -> StoredReports:
        return StoredReports(self.project_folder, self.id)

    # Runs

    def claim_of(
        self,
        request: RefreshRequest,
        trigger: str = "adhoc",
        *,
        requested_by: str | None = None,
        key: str | None = None,
        retried: bool = True,
    ) -> Claim:
        scope = [request.select.model_dump(), request.parameters()["only"], list(request.tables)]
        return Claim(
            flow=FLOW_NAME,
            job=self.id,
            trigger=trigger,
            title=f"{self.name}: {request}",
            key=key,
            scope=digest(*scope, *["verify"] * request.verify),
            parameters=request.parameters(),
            retry=self.spec.retry if retried else NO_RETRY,
            notify=self.spec.notify,
            requested_by=requested_by,
        )

    @property
    def schedules(self) -> Sequence[Schedule]:
        entries = self.spec.schedules.items()
        return [Schedule(name, entry.cron, self.timezone) for name, entry in entries]

    def claim_due(self, ledger: Ledger, now: datetime, paused: Collection[str]) -> None:
        """Only a schedule's latest time counts: one refresh makes up for any number of missed."""
        names = [name for name in self.spec.schedules if name not in paused]
        if not self.spec.active or not names:
            return
        with ledger.connection.transaction():
            # Schedule and sensor go by different clocks, and must not claim out of order.
            lock(ledger.connection, "gateway claims", self.id)
            self._claim_latest(ledger, now, names)

    def _claim_latest(self, ledger: Ledger, now: datetime, names: Sequence[str]) -> None:
        busy = {(run.key or "").rpartition("@")[0] for run in ledger.unfinished(FLOW_NAME, self.id)}
        for name in sorted(names, key=lambda name: self.spec.schedules[name].verify):
            due, entry = self._latest_time(name, now), self.spec.schedules[name]
            last = self._last_claimed(ledger, name)
            if name not in busy and (last is None or last < due) and not self._waits(ledger, name):
                select = self.spec.select_of(name)
                request = RefreshRequest(
                    select, entry.force, parallel=entry.parallel, verify=entry.verify
                )
                ledger.claim(
                    [self.claim_of(request, "schedule", key=f"{name}@{due.isoformat()}")], now
                )

    def _waits(self, ledger: Ledger, schedule: str) -> bool:
        """A verification lets refreshes finish first, or it would find what they are loading."""
        return self.spec.schedules[schedule].verify and bool(ledger.unfinished(FLOW_NAME, self.id))

    def concerns(self, ledger: Ledger, now: datetime) -> Iterator[Concern]:
        if not self.spec.active:
            yield Concern(Level.INACTIVE, "It is inactive.", f"Set `active: true` in {self.file}.")
            return
        for name in self.spec.schedules:
            due, last = self._latest_time(name, now - _GRACE), self._last_claimed(ledger, name)
            if last is not None and last < due and not self._waits(ledger, name):
                local = due.astimezone(self.project_folder.zone)
                reason = (
                    f'The run "{name}" that was due at {local:%Y-%m-%d %H:%M %Z} has not begun.'
                )
                yield Concern(Level.OVERDUE, reason, "See in Dagster that its schedule is on.")
        found = ask_target(self.target_identity[0], lambda: self._ask(ledger.connection))
        if found is None:
            reason = "Its inventory cannot be read, so nothing is known about its staged rows."
            yield Concern(Level.WARNING, reason, "Check the target with `dds check`.")
        elif any(found):
            unfinished = ledger.unfinished(FLOW_NAME, self.id)
            yield from inventory_concerns(self.name, found[0], unfinished)
            yield from copy_concerns(self.name, found[1], unfinished)

    def _ask(self, platform: Connection) -> tuple[list[Trouble], list["CopyStatus"]]:
        with self.connect() if self.spec.target.url else nullcontext(platform) as target:
            return self._troubles(target), self.copies(target)

    def copies(self, target: Connection | None = None) -> list["CopyStatus"]:
        """How far each of its copies follows staging."""
        if not self.spec.copies:
            return []
        from dds_pipelines.gateways.copies.state import copy_statuses

        with nullcontext(target) if target else self.connect() as connection:
            return copy_statuses(connection, self.spec, self.id)

    def _troubles(self, target: Connection) -> list[Trouble]:
        spec = self.spec
        troubles, tenants = read_troubles(self.state(target), self.schema)
        known = {table.name for table in self.known_tables()} if troubles else set()
        selects = [spec.select, *map(spec.select_of, spec.refresh_schedules)]
        regular = [self.selection(with_keys(select, tenants)) for select in selects]

        def is_regular(t: Trouble) -> bool:
            return spec.asks_for(t.table, t.key) and any(
                s.has_dataset(t.dataset) and s.has(t.key, t.by_tenant, t.by_year) for s in regular
            )

        return [
            t._replace(is_regular=is_regular(t), is_closed=spec.closed.guards(t.table, t.key))
            for t in troubles
            if t.table in known or spec.would_take(t.table)
        ]

    def longest_age(self, dataset: str) -> timedelta:
        """By default twice the longest pause of the most frequent schedule, or a week."""
        if hours := self.spec.max_age_hours:
            return timedelta(hours=hours)
        pauses = [
            _longest_pause(entry.cron)
            for name, entry in self.spec.refresh_schedules.items()
            if self.selection(self.spec.select_of(name)).has_dataset(dataset)
        ]
        return 2 * min(pauses) if pauses else timedelta(weeks=1)

    def tidy(self, ledger: Ledger, now: datetime) -> None:
        self._reports.remove(now - timedelta(days=self.project_folder.settings.retention.log_days))
        ledger.connection.execute(
            """DELETE FROM dds.gateway_events USING dds.runs WHERE runs.id = run_id
               AND flow = %s AND job = %s AND shown_in_dagster AND finished_at IS NOT NULL""",
            [FLOW_NAME, self.id],
        )

    def _latest_time(self, schedule: str, now: datetime) -> datetime:
        after = (now + timedelta(seconds=1)).astimezone(ZoneInfo(self.timezone))
        return next(CronSim(self.spec.schedules[schedule].cron, after, reverse=True)).astimezone(
            UTC
        )

    def _last_claimed(self, ledger: Ledger, schedule: str) -> datetime | None:
        for run in ledger.find(FLOW_NAME, self.id, key_prefix=f"{schedule}@", newest=1):
            return datetime.fromisoformat((run.key or "").rpartition("@")[2])
        return None


@cache
def _longest_pause(cron: str) -> timedelta:
    # From a Friday, so that a weekend is among the first times.
    times = islice(CronSim(cron, datetime(2001, 1, 5)), 400)
    return max(later - earlier for earlier, later in pairwise(times))


def _without_login(place: object) -> str:
    return _LOGIN.sub("", place.get_secret_value() if isinstance(place, SecretStr) else str(place))
