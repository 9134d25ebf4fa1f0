"""Dated deliveries and undo. The model plays the ledger's successful runs on plain snapshots."""

import io
import zipfile
from datetime import UTC, datetime

from dds_pipelines_tests.faults.kinds import change
from dds_pipelines_tests.faults.scenario import Scenario

TABLES, KEYS = ("units", "owners"), range(300)
OPEN = datetime(2999, 12, 31, tzinfo=UTC)
RUN = ("import", "run", "register")


def history_of(deliveries):
    """The versions that these dates and snapshots give. Of two for one date, the later stands."""
    snapshots, versions = dict(deliveries), []
    dates = sorted(snapshots)
    for key in KEYS:
        for start, end in zip(dates, [*dates[1:], OPEN], strict=False):
            if (value := snapshots[start].get(key)) is None:
                continue
            is_continued = versions and versions[-1][::3] + versions[-1][2:3] == (key, value, start)
            versions.append((key, versions.pop()[1] if is_continued else start, end, value))
    return versions


class FirstImport(Scenario):
    command = RUN
    earlier_months, month, prefix = (), 1, ""
    # The share of rows that differ from the usual.
    unrest = 0.1

    def prepare(self):
        columns = {"id": {"type": "integer"}, "beds": {"type": "integer"}}
        files = {f"{t}.csv": {"table": t, "key": ["id"], "columns": columns} for t in TABLES}
        layout = {"delivery_date": {"name_format": "list_%Y-%m-%d_*"}, "files": files}
        self.write("config/importers/register/layout.yaml", layout)
        properties = "sdm.stabilizationPeriod=0\ntransaction.chunksize=10"
        self.write("config/importers/register/config.properties", properties)
        self.inbox, self.deliveries = self.root / "var/inbox/register", {}
        for month in self.earlier_months:
            self.deliver(month)
            self.dds(*RUN)
        self.earlier = list(self.deliveries)
        if self.month:
            self.deliver(self.month, self.prefix)

    def deliver(self, month, prefix=""):
        chance = self.random.random
        rows = {k: month if chance() < self.unrest else 0 for k in KEYS if chance() > 0.05}
        name = f"{prefix}list_2024-{month:02}-01_{len(self.deliveries)}.zip"
        self.deliveries[name] = datetime(2024, month, 1, tzinfo=UTC), rows
        text = "id;beds\n" + "".join(f"{key};{beds}\n" for key, beds in rows.items())
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for table in TABLES:
                archive.writestr(f"{table}.csv", text)
        self.write("var/inbox/register/.upload", content.getvalue()).rename(self.inbox / name)

    def change(self):
        self.deliver(self.random.choice([1, 2, 5]))

    def successes(self):
        runs = [run for run in self.runs() if run.state == "success"]
        return [run.parameters for run in sorted(runs, key=lambda run: run.finished_at)]

    def history(self, table):
        if self.sql(f"SELECT to_regclass('register.{table}')") == [(None,)]:
            return []
        return self.sql(
            f'SELECT id, "ValidFrom", "ValidTo", beds FROM register.{table} ORDER BY 1, 2'
        )

    def judge(self):
        health, standing = self.health(), list(self.earlier)
        for run in self.successes():
            if run["mode"] == "undo":
                assert standing.pop() == run["delivery"]
            else:
                assert run["delivery"] not in standing, "it was imported twice"
                standing.append(run["delivery"])
        assert self.successes() or not self.has_exited_well
        kept = {path.name for path in self.root.glob("var/archive/**/*.zip")}
        waiting = {path.name for path in self.inbox.glob("*.zip")}
        assert kept | waiting == set(self.deliveries)
        assert kept <= {*self.earlier, *standing}, "it was archived without an import"
        expected = history_of(self.deliveries[name] for name in standing)
        # The manual lets readers see a part of a transactional delivery.
        is_partial = any(name.startswith("transactional") for name in waiting - set(standing))
        is_equal = all(self.history(table) == expected for table in TABLES)
        assert is_equal or is_partial, f"the history is not that of {standing}"
        states = {run.state for run in self.runs()}
        assert health != "ok" or "success" in states or states <= {"pending", "cancelled"}
        assert health != "ok" or is_equal
        return health

    def recover(self):
        if (self.inbox / "LOCKED").exists():
            self.dds("import", "unlock", "register")
        self.dds(*RUN)
        assert list(self.inbox.iterdir()) == []
        assert self.judge() in ("ok", "warning")


class NextDelivery(FirstImport):
    earlier_months, month = (1, 3), 4


class AllRowsChange(NextDelivery):
    unrest = 1


class SlottedDelivery(NextDelivery):
    month = 2


class ReplacingDelivery(NextDelivery):
    month = 3


class TransactionalDelivery(NextDelivery):
    prefix = "transactional_"


class Undo(FirstImport):
    """Of a delivery that was slotted in."""

    command = ("import", "undo", "register", "--yes")
    earlier_months, month = (1, 3, 2), None
    spared = (change,)

    def recover(self):
        if not self.successes():
            self.dds(*self.command)
        assert self.successes()
        super().recover()
