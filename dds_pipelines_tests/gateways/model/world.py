"""The model, its real source and a gateway between them, with the claims that must always hold."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.gateways.model.erp import (
    BY_TENANT,
    BY_YEAR,
    COLUMNS,
    DATASETS,
    TENANTS,
    Erp,
    Selection,
    Slice,
    as_text,
)
from dds_pipelines_tests.gateways.model.sources import Files


@dataclass
class Reading:
    """The source's slices when a command began."""

    slices: dict
    # What the command was asked to read. It may read more, such as slices that rows have left.
    asked: Selection | None = None
    is_complete: bool = False
    reported: set = field(default_factory=set)

    def covers(self, place):
        return place in self.reported or bool(
            self.is_complete and self.asked and place in self.asked
        )


class World:
    def __init__(self, project, dds, source):
        self.project, self.dds, self.source = project, dds, source
        self.erp = Erp({table: {} for table in source.tables})
        self.readings, self.story, self.before_last_edit = [], [], {}
        # Above zero while a command is interrupted by other steps.
        self.depth = 0
        # The closed tenant-years, and what each of their slices may hold.
        self.closed, self.frozen = set(), {}
        # The tables whose declared key is empty, and whether any ever was.
        self.unkeyed, self.had_keys = set(), source.has_keys
        self.backup = {}

    def tell(self, line):
        self.story.append("    " * self.depth + line)

    def begin(self, random):
        erp = self.erp
        for table in [table for table in erp.tables if table != "lines"]:
            for _ in range(random.randint(3, 10)):
                erp.add(random, table)
        for tenant in TENANTS:
            erp.add(random, "accounts", tenant=tenant)
        # Only a tenant with a hundred rows is guarded against their loss.
        for _ in range(random.choice([0, 0, 110])):
            erp.add(random, "postings", tenant="a")
        self.load()

    def load(self):
        for table in self.erp.tables:
            self.create(table)
        self.configure()
        self.run()
        self.check()
        self.backup = {table: dict(rows) for table, rows in self.erp.tables.items()}

    def create(self, table):
        self.source.create(table, self.erp.types(table), self.erp.tables[table])

    @contextmanager
    def editing(self, before_commit=lambda: None):
        """What the block does to the model's rows is then done to the source's."""
        before = {table: dict(rows) for table, rows in self.erp.tables.items()}
        yield self.erp
        after = {t: rows for t, rows in self.erp.tables.items() if t not in self.erp.dropped}
        edited, self.erp.tables = self.erp.tables, before
        with self.source.writing(before, after):
            before_commit()
        self.erp.tables = edited
        self.before_last_edit = before

    @contextmanager
    def paused(self, moment, has_read):
        """The block runs inside the latest command, which may then read again with its config."""
        self.readings[-1].is_complete = has_read
        config = {"first_month": self.erp.first_month, "date_columns": {**self.erp.date_columns}}
        self.depth += 1
        self.tell(f"before {moment}:")
        yield
        self.depth -= 1
        self.readings.append(Reading(replace(self.erp, **config).slices()))

    def configure(self):
        erp, datasets = self.erp, defaultdict(dict)
        settings = {table: {"date_column": column} for table, column in erp.date_columns.items()}
        settings["currencies"] = {"shared": True}
        settings["lines"] = {
            "via": {"table": "headers", "key": {"header_id": "id"}},
            "balance": [{"debit": "debit", "credit": "credit"}],
        }
        for table in erp.tables:
            entry = self.source.entry(table, erp.types(table), settings.get(table, {}))
            keyless = {"key": []} if table in self.unkeyed else {}
            datasets[DATASETS[table]] |= {name: own | keyless for name, own in entry.items()}
        closed = defaultdict(list)
        for tenant, year in sorted(self.closed):
            closed[year].append(tenant)
        document = {
            "source_id": 1,
            "source": self.source.spec(),
            "tenants": {"column": "tenant"},
            "fiscal_year_start": f"{erp.first_month:02}-01",
            "datasets": datasets,
            "closed_years": dict(closed),
            "select": {kind: values for kind, values in vars(erp.select).items() if values},
        }
        self.project.write("config/gateways/erp.yaml", document)

    def command(self, asked, *words):
        """Run a command that reads the source, and note what the source held."""
        self.tell(" ".join(["dds gateway", *words]))
        line, reading = len(self.story) - 1, Reading(self.erp.slices(), asked)
        self.readings.append(reading)
        result = self.dds("gateway", words[0], "erp", "--json", *words[1:])
        errors = [text for text in result.err.splitlines() if "error " in text.lower()[:40]]
        self.story[line] += f"  -> {result.code} {' '.join(errors)[:400]}"
        assert result.code in (0, 1) and "Traceback" not in result.err, result.err
        return reading, result

    def run(self, narrowed=None, *options, is_disturbed=False):
        narrowed = narrowed or Selection()
        chosen = narrowed | self.erp.select
        asked = None if "--failed" in options else chosen
        before = self.staged() if self.closed else {}
        reading, result = self.command(asked, "run", *narrowed.options(), *options)
        reading.reported = {
            Slice(s["table"], s["tenant"], s["fiscal_year"])
            for s in result.json.get("slices", [])
            if s["outcome"] != "failed"
        }
        reading.is_complete |= result.code == 0 or not is_disturbed
        if asked and not is_disturbed:
            if self.closed and self.is_sound():
                self.check_none_doubled(before)
            if result.code == 0:
                self.check_loaded(chosen)
            elif "in closed year" in result.err:
                assert self.closed_differences(), "False alarm: no closed year has changed."
                if chosen == Selection() and self.is_sound():
                    self.check_none_lost(before)
            elif "would be staged twice" in result.err:
                assert self.moved_from_vanished_tenants(), "False alarm: no such row has moved."
            elif self.is_sound():
                assert "--accept-loss" in result.err, "False alarm: the source is sound."
        return result

    def inventory(self, is_disturbed=False):
        reading, result = self.command(Selection(), "inventory", "--tables")
        reading.is_complete = True
        if result.code == 0 and not is_disturbed:
            unlisted = (reading.slices.keys() | self.staged().keys()) - self.shown().keys()
            assert not unlisted, f"The inventory leaves out {unlisted}."

    def verify(self):
        """It finds the very slices in which the model and staging differ."""
        self.tell("dds gateway verify")
        everything = ["--tenant", "all", "--year", "all", "--dataset", "all"]
        result = self.dds("gateway", "verify", "erp", "--json", *everything)
        found = {
            Slice(d["table"], d["tenant"], d["fiscal_year"]) for d in result.json["differences"]
        }
        self.readings.append(Reading(self.erp.slices()))
        expected = self.differing()
        if getattr(self.source, "is_versioned", False):
            # The model knows no versions, and they may be all that differs.
            assert found >= expected, f"Verify misses {expected - found}."
        else:
            assert found == expected, f"Verify and the model disagree on {found ^ expected}."
        assert result.code == bool(found), result.err
        return found

    def differing(self):
        source, staged = self.erp.slices(), self.staged()
        return {place for place in {*source, *staged} if source.get(place) != staged.get(place)}

    def closed_differences(self):
        return {place for place in self.differing() if place[1:] in self.closed}

    def moved_from_vanished_tenants(self):
        source = self.erp.slices()
        tenants = {place.tenant for place in source}
        kept = {place: rows for place, rows in self.staged().items() if place.tenant not in tenants}
        return _ids(kept) & _ids(source)

    def freeze(self):
        """What the closed slices hold now is what they may hold."""
        staged = self.staged()
        for place in (Slice(table, *key) for table in BY_YEAR for key in self.closed):
            self.frozen.setdefault(place, []).append(staged.get(place, []))

    def is_sound(self):
        return self.erp.is_balanced() and not self.erp.retyped and not self.erp.dropped

    def staged(self):
        queries = [
            f"""SELECT '{table}', {"_tenant" if table in BY_TENANT else "NULL"},
                    {"_fiscal_year" if table in BY_YEAR else "NULL"}, {", ".join(COLUMNS[table])}
                FROM staging.{table}"""
            for table in self.erp.tables
        ]
        found = defaultdict(list)
        with connect(self.project.url) as connection:
            for row in [row for query in queries for row in connection.execute(query)]:
                found[Slice(*row[:3])].append(as_text(row[3:]))
        return {place: sorted(rows) for place, rows in found.items()}

    def shown(self):
        query = "SELECT table_name, tenant, fiscal_year, check_result FROM staging._dds_inventory"
        return {Slice(*row[:3]): row[3] for row in self.project.sql(query)}

    def shown_by_command(self):
        lines = self.dds("gateway", "inventory", "erp", "--cached", "--tables", "--json").json
        return {
            Slice(line["table"], line["tenant"], line["fiscal_year"]): line["check"]
            for line in lines["inventory"]
        }

    def last_read(self, place):
        """The slice at its last certain reading, and at each later one that may have taken it."""
        states = []
        for reading in reversed(self.readings):
            states.append(reading.slices.get(place, []))
            if reading.covers(place):
                break
        return states

    def check(self):
        """No key is staged twice, and what is shown as passed equals the source as last read."""
        staged = self.staged()
        for place, states in self.frozen.items():
            rows = staged.get(place, [])
            assert rows in states, f"Closed, but {_difference(place, rows, states[0])}"
        # A declared key, as a file's is, holds within a tenant.
        is_declared = isinstance(self.source, Files)
        keys = Counter(
            (place.table, is_declared and place.tenant, row[0])
            for place, rows in staged.items()
            for row in rows
        )
        twice = [key for key, count in keys.items() if count > 1]
        assert not (twice and self.had_keys), f"Staged twice: {twice[:5]}"
        shown = [*self.shown().items(), *self.shown_by_command().items()]
        for place in [place for place, result in shown if result == "passed"]:
            rows, states = staged.get(place, []), self.last_read(place)
            assert rows in states, f"Passed, but {_difference(place, rows, states[-1])}"

    def check_loaded(self, chosen):
        """After a successful run, all that it chose is staged and passed, or has vanished."""
        source, staged, shown = self.erp.slices(), self.staged(), self.shown()
        tenants = {place.tenant for place in source} | {None}
        for place in [place for place in {*source, *staged, *shown} if place in chosen]:
            is_gone = place.table in self.erp.dropped or place.tenant not in tenants
            if is_gone and shown.get(place) == "vanished":
                continue
            rows, wanted = staged.get(place, []), source.get(place, [])
            assert rows == wanted, f"Loaded, but {_difference(place, rows, wanted)}"
            assert shown.get(place) == ("passed" if rows else None), (
                f"False alarm: {place} is {shown.get(place)}."
            )

    def check_none_lost(self, before):
        """A row that was staged, and that the source still has, is staged in some year."""
        old, source, staged = (set(_ids(s)) for s in (before, self.erp.slices(), self.staged()))
        assert not (lost := (old & source) - staged), f"In no year: {sorted(lost)[:5]}"

    def check_none_doubled(self, before):
        """With or without a key, a run stages no row of a closed year a second time."""
        closed = _ids({place: rows for place, rows in before.items() if place[1:] in self.closed})
        twice = closed & (_ids(self.staged()) - _ids(before))
        assert not twice, f"Closed, and staged again: {sorted(twice)[:5]}"

    def finish(self):
        """Once the source is sound again, one full run makes staging equal to it."""
        result = self.run(None, "--accept-loss", "all")
        assert result.code == 0, "The last run failed."
        self.check()
        assert self.staged() == self.erp.slices(), "Staging differs at the end."
        assert not self.verify()


def _ids(slices):
    return Counter((place.table, row[0]) for place, rows in slices.items() for row in rows)


def _difference(place, staged, source):
    extra, missing = sorted({*staged} - {*source}), sorted({*source} - {*staged})
    return f"{place} has {extra[:3]} and lacks {missing[:3]}."
