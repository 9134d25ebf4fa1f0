"""A gateway's loads, verifications and copies. The model is each state that the source has had."""

import io
from collections import Counter, defaultdict
from datetime import date
from decimal import Decimal

import pyarrow.parquet as pq
import sqlalchemy as sa
import yaml

from dds_pipelines_tests.faults.scenario import Scenario

PLACES = [(tenant, year) for tenant in ("1", "2") for year in (2023, 2024)]
# Enough for a refresh by key ranges.
ROWS_PER_SLICE = 600
# `totals` has no key, and changes with the journal.
TABLES = ("journal", "totals")
COLUMNS = "id, tenant, booked, amount, note"
TYPES = "id integer {}, tenant integer, booked date, amount numeric(12,2), note varchar(40)"
RUN = ("gateway", "run", "erp")


def by_slice(rows):
    """From rows that start with table, tenant and year."""
    slices = defaultdict(Counter)
    for row in rows:
        slices[row[:3]][row[3:]] += 1
    return dict(slices)


def differing(one, other):
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


class FirstLoad(Scenario):
    command = RUN
    is_loaded = False

    def prepare(self):
        url = self.source_url()
        self.engine = sa.create_engine(
            url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )
        by_year = {"date_column": "booked"}
        gateway = {
            "source_id": 1,
            "source": {"kind": "sql", "url": self.relayed("source", url)},
            "tenants": {"column": "tenant"},
            "datasets": {"books": dict.fromkeys(TABLES, by_year)},
            "copies": self.copies(),
        }
        self.write("config/gateways/erp.yaml", gateway)
        self.journal, self.states = {}, []
        with self.engine.begin() as source:
            source.exec_driver_sql(f"CREATE TABLE journal ({TYPES.format('PRIMARY KEY')})")
            source.exec_driver_sql(f"CREATE TABLE totals ({TYPES.format('')})")
        keys = range(ROWS_PER_SLICE * len(PLACES))
        self.book({key: self.posting(key, PLACES[key // ROWS_PER_SLICE]) for key in keys})
        if self.is_loaded:
            self.dds(*RUN)
            self.prepare_night()
        else:
            self.states.insert(0, {})
        # The states from here on are those that the command can have seen.
        self.first_seen = len(self.states) - 1

    def prepare_night(self):
        self.change()

    def source_url(self):
        return self.url

    def copies(self):
        return []

    def posting(self, key, place):
        amount = Decimal(self.random.randrange(10**6)).scaleb(-2)
        return key, int(place[0]), date(place[1], 3, 1), amount, f"note {self.random.random()}"

    def change(self):
        """Edits that no sum shows, other edits, a deletion, an insert and a move."""
        keys = self.random.sample(sorted(self.journal), 7)
        rows = {key: (*self.journal[key][:4], f"edit {len(self.states)}") for key in keys[:4]}
        rows[keys[4]] = (*self.journal[keys[4]][:3], Decimal("0.01"), None)
        rows[keys[5]] = None
        for key in (keys[6], 10_000 + len(self.states)):
            rows[key] = self.posting(key, self.random.choice(PLACES))
        self.book(rows)

    def book(self, rows):
        """Write these rows of the journal in one transaction. None deletes a row."""
        self.journal = {key: row for key, row in (self.journal | rows).items() if row}
        sums = Counter()
        for _, tenant, booked, amount, _ in self.journal.values():
            sums[tenant, booked] += amount
        totals = [(0, *place, amount, None) for place, amount in sums.items()]
        with self.engine.begin() as source:
            source.exec_driver_sql(f"DELETE FROM journal WHERE id IN {(-1, *rows)}")
            source.exec_driver_sql("DELETE FROM totals")
            for table, new in (("journal", filter(None, rows.values())), ("totals", totals)):
                values = ", ".join(f"({', '.join(map(_literal, row))})" for row in new)
                source.exec_driver_sql(f"INSERT INTO {table} VALUES {values}")
        tables = {"journal": self.journal.values(), "totals": totals}
        self.states.append(
            by_slice((t, str(r[1]), r[2].year, *r) for t, rows in tables.items() for r in rows)
        )

    def slices_in(self, schema):
        tables = [t for t in TABLES if self.sql(f"SELECT to_regclass('{schema}.{t}')")[0][0]]
        query = f"SELECT '{{1}}', _tenant, _fiscal_year, {COLUMNS} FROM {{0}}.{{1}}"
        return by_slice(row for table in tables for row in self.sql(query.format(schema, table)))

    def ages(self, staged, place):
        """The states of the source that all tables of this tenant and year are equal to."""
        keys = [(table, *place) for table in TABLES]
        states = enumerate(self.states)
        return [n for n, state in states if all(state.get(k) == staged.get(k) for k in keys)]

    def judge(self):
        staged, health, runs = self.slices_in("staging"), self.health(), self.runs()
        ages = {place: self.ages(staged, place) for place in PLACES}
        assert all(ages.values()), f"a year is in a state that the source never had: {ages}"
        keys = Counter(row[0] for key, rows in staged.items() for row in rows if "journal" in key)
        assert max(keys.values(), default=1) == 1, "a key is staged twice"
        is_fresh = all(max(found) >= self.first_seen for found in ages.values())
        self.judge_work(staged, is_fresh, health, runs)
        # Not always, since these two also mend the state from which the next run starts.
        if staged and self.random.random() < 0.4:
            self.judge_inventory(staged)
            self.dds("gateway", "verify", "erp", succeeds=not differing(staged, self.states[-1]))
        else:
            self.judge_inventory(staged, "--cached")

    def judge_work(self, staged, is_fresh, health, runs):
        states = {run.state for run in runs}
        assert is_fresh or not (self.has_exited_well or "success" in states)
        assert is_fresh or health != "ok" or states <= {"pending", "cancelled"}

    def judge_inventory(self, staged, *options):
        answer = self.dds("gateway", "inventory", "erp", "--tables", *options)
        for line in answer["inventory"]:
            key = line["table"], line["tenant"], line["fiscal_year"]
            assert line["staged_rows"] == staged.get(key, Counter()).total(), line
            if line["check"] == "passed" and not options:
                assert staged.get(key) == self.states[-1].get(key), line
        return answer

    def recover(self):
        self.dds(*RUN)
        staged = self.slices_in("staging")
        assert differing(staged, self.states[-1]) == []
        answer = self.judge_inventory(staged, "--cached")
        assert {line["check"] for line in answer["inventory"] + answer["copies"]} == {"passed"}
        self.dds("gateway", "verify", "erp")
        assert self.health() in ("ok", "warning")
        self.judge_record_of_changes()

    def judge_record_of_changes(self):
        """Each row that has come or gone is recorded once, whichever attempt wrote it."""
        recorded = self.sql("""
            SELECT tenant, fiscal_year,
                sum(CASE change WHEN 'added' THEN rows WHEN 'removed' THEN -rows ELSE 0 END)
            FROM staging._dds_changes WHERE table_name = 'journal' GROUP BY 1, 2 ORDER BY 1, 2""")
        assert recorded == [(*p, self.states[-1]["journal", *p].total()) for p in PLACES]


class Refresh(FirstLoad):
    is_loaded = True


class Truncate(Refresh):
    command = (*RUN, "--truncate", "--yes")

    def judge_record_of_changes(self):
        """It starts anew."""


class FirstLoadFromMariaDB(FirstLoad):
    def source_url(self):
        return self.fixture("mariadb")()


class RefreshFromMariaDB(FirstLoadFromMariaDB):
    is_loaded = True


class Verify(Refresh):
    """One value differs, which no count or sum shows."""

    command = ("gateway", "verify", "erp")
    can_succeed = False

    def change(self):
        key = self.random.choice([k for k, row in self.journal.items() if row[2].year == 2023])
        self.book({key: (*self.journal[key][:4], f"edit {len(self.states)}")})

    def judge_work(self, staged, is_fresh, health, runs):
        assert differing(staged, self.states[0]) == []
        super().judge_work(staged, is_fresh, health, runs)


class CloseDifferingYear(Verify):
    command = ("gateway", "close", "erp", "--year", "2023")

    def closed_years(self):
        text = (self.root / "config/gateways/erp.yaml").read_text()
        return yaml.load(text, yaml.BaseLoader).get("closed_years")

    def judge_work(self, staged, is_fresh, health, runs):
        super().judge_work(staged, is_fresh, health, runs)
        if self.closed_years() or self.has_exited_well:
            assert self.closed_years() == {"2023": ["1", "2"]}
            assert is_fresh and "success" in [run.state for run in runs]

    def recover(self):
        if self.closed_years():
            self.change()
            self.dds(*RUN, succeeds=False)
            assert differing(self.slices_in("staging"), self.states[0]) == []
            self.dds("gateway", "reopen", "erp", "--year", "2023")
        self.dds(*RUN)
        self.dds(*self.command)
        super().recover()


class CloseYear(CloseDifferingYear):
    can_succeed = True

    def prepare_night(self):
        """Both sides are equal."""


class CopyToFolder(Refresh):
    def copies(self):
        return [{"kind": "parquet", "path": "lake"}]

    def files(self):
        lake = self.root / "lake"
        return {str(p.relative_to(lake)): p.read_bytes() for p in lake.rglob("*.parquet")}

    def copied(self):
        columns = ["_tenant", "_fiscal_year", *COLUMNS.split(", ")]
        return by_slice(
            (name.split("/")[0], *row.values())
            for name, content in self.files().items()
            for row in pq.ParquetFile(io.BytesIO(content)).read(columns).to_pylist()
        )

    def judge_work(self, staged, is_fresh, health, runs):
        copied = self.copied()
        for key in staged:
            ages = [n for n, state in enumerate(self.states) if state[key] == copied.get(key)]
            assert ages, f"the copy of {key} is in a state that the source never had"
            is_fresh &= max(ages) >= self.first_seen
        super().judge_work(staged, is_fresh, health, runs)
        assert (
            health != "ok" or not differing(copied, staged) or not all(r.finished_at for r in runs)
        )

    def judge_inventory(self, staged, *options):
        answer = super().judge_inventory(staged, *options)
        if answer["copies"][0]["check"] == "passed":
            assert differing(self.copied(), staged) == []
        return answer


class CopyToS3(CopyToFolder):
    def copies(self):
        self.bucket = self.fixture("bucket")
        endpoint = self.relayed("s3", self.bucket.settings["endpoint_url"])
        place = {"path": f"{self.bucket.url}/{self.root.name}", "endpoint_url": endpoint}
        return [{"kind": "parquet", **self.bucket.settings, **place}]

    def files(self):
        return self.bucket.files(f"{self.root.name}/")


class CopyToDatabase(CopyToFolder):
    def copies(self):
        return [{"kind": "sql", "url": self.relayed("mart", self.url), "schema": "mart"}]

    def copied(self):
        return self.slices_in("mart")


def _literal(value):
    return "NULL" if value is None else f"'{value}'"
