"""Importers against dlt's `scd2`: a wide register of 500,000 rows, and years of a narrow one.

`python -m benchmarks.importers [PART...]`. By default: first_load, next_load, every_row, folder
and reading. Only when named: shapes, history and ten_times.
"""

import json
import shlex
import shutil
import sys
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import sql

from benchmarks.harness import ROUNDS, Bench, Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import Connection, connect
from dds_pipelines.storage.copy import copy_batches
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.columns import SQL_TYPES

ROWS = scaled(500_000)
PEER = Path(__file__).with_name("peers") / "dlt_scd2.py"
KINDS = ["date"] * 5 + ["integer"] * 4 + ["decimal"] * 2 + ["boolean"] * 2 + ["text"] * 45
TYPES = {"id": "text", "version": "integer"} | {f"{k}_{n}": k for n, k in enumerate(KINDS)}
NARROW_KINDS = ["date", "date", "integer", "decimal", "boolean", *["text"] * 5]
NARROW_TYPES = {"id": "text", "version": "integer"} | {
    f"{k}_{n}": k for n, k in enumerate(NARROW_KINDS)
}
FIRST_DAY, SNAPSHOTS = np.datetime64("2020-01-01"), 100
_DLT_FORMATS = ("csv", "parquet")
_STEP, _VARIETY = 20_000, 5000
_WORDS = ("region", "sygehus", "klinik", "læge", "afdeling", "center", "Århus", "vej", "hus")


def _vocabulary(kind: str, chance: np.random.Generator, bad: float) -> pa.Array:
    def value() -> str:
        number = int(chance.integers(10**6))
        if kind != "text" and chance.random() < bad:
            return f"ukendt {number}"
        if chance.random() < 0.1:
            return ""
        words = " ".join(chance.choice(_WORDS, chance.integers(2, 6)))
        return {
            "date": str(np.datetime64("2000-01-01") + number % 9000),
            "integer": str(number),
            "decimal": f"{number},{number % 100:02}",
            "boolean": str(number % 2 == 0),
            "text": f'"{words}; {number}"' if number % 50 == 0 else f"{words} {number % 1000}",
        }[kind]

    return pa.array([value() for _ in range(_VARIETY)])


@cache
def _vocabularies(bad: float) -> dict[str, pa.Array]:
    chance = np.random.default_rng(1)
    return {kind: _vocabulary(kind, chance, bad) for kind in dict.fromkeys(KINDS)}


@dataclass(frozen=True)
class Snapshot:
    """About 1.2 KB a row. Each number changes another 2% of the rows, so 50 change them all."""

    number: int = 0
    rows: int = ROWS
    # The share of typed fields that cannot be parsed.
    bad: float = 0

    @cached_property
    def versions(self) -> np.ndarray:
        return (np.arange(self.rows) % 50 + self.number) // 50

    def later(self, numbers: int) -> "Snapshot":
        return replace(self, number=self.number + numbers)

    def file(self, folder: Path) -> Path:
        path = folder / f"{self.rows}-{self.number}-{self.bad:.2f}.zip"
        if not path.exists():
            self._write(path)
        return path

    def _write(self, path: Path) -> None:
        chance, vocabularies = np.random.default_rng(2), _vocabularies(self.bad)
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("entities.csv", "w", force_zip64=True) as file,
        ):
            file.write(f"{';'.join(TYPES)}\r\n".encode("utf-8-sig"))
            for start in range(0, self.rows, _STEP):
                numbers = np.arange(start, min(start + _STEP, self.rows))
                ids = numbers * 2_654_435_761 % 10**11 + 10**11
                fields = [pa.array(n).cast(pa.string()) for n in (ids, self.versions[numbers])]
                picks = chance.integers(_VARIETY, size=(len(KINDS), len(ids)))
                fields += [vocabularies[k].take(p) for k, p in zip(KINDS, picks, strict=True)]
                lines = pc.binary_join_element_wise(*fields, ";")
                file.write(bytes_of(pc.binary_join_element_wise(lines, "\r\n", "")))


class Target:
    """A database and a folder: ours, or dlt's by the format of its load files."""

    def __init__(self, stage: Bench, name: str) -> None:
        self.stage, self.name, self.is_ours = stage, name, name not in _DLT_FORMATS
        self.url, self.folder = stage.url(name), stage.folder / name
        # What it has been given last, and how many rows its history must have.
        self.holds: Snapshot | None = None
        self.total = 0

    def reset(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.stage.new_database(self.name)
        self.holds, self.total = None, 0
        if self.is_ours:
            columns = {name: {"type": kind} for name, kind in TYPES.items()}
            columns["id"]["on_error"] = "fail"
            file = {"table": "entities", "key": ["id"], "columns": columns}
            files = {"config/importers/register/layout.yaml": {"files": {"entities.csv": file}}}
            self.stage.project(self.name, {n: json.dumps(c) for n, c in files.items()}, self.url)

    def command(self, delivery: Path) -> list[object]:
        if self.is_ours:
            return [*dds(self.folder, "import", "run", "register", delivery)]
        return [peer_python(), PEER, delivery, self.url, self.folder, json.dumps(TYPES), self.name]

    def load(self, snapshot: Snapshot) -> None:
        """Without timing it."""
        self._expect(snapshot)
        measure(self.command(snapshot.file(self.stage.folder)))

    def start_from(self, snapshot: Snapshot) -> None:
        if self.holds != snapshot:
            self.reset()
            self.load(snapshot)

    def contender(
        self, snapshots: Sequence[Snapshot], *, first: bool = False, name: str = "", file: str = ""
    ) -> Contender:
        """Each round takes the next snapshot: as a `first` load, or on top of the one before."""
        coming, link = iter(snapshots), self.stage.folder / f"{file or self.name}.zip"

        def prepare() -> None:
            if first:
                self.reset()
            else:
                # What autovacuum does between two nightly deliveries.
                with connect(self.url) as connection:
                    connection.execute("VACUUM ANALYZE")
            self._expect(snapshot := next(coming))
            link.unlink(missing_ok=True)
            link.symlink_to(snapshot.file(self.stage.folder))

        name = name or ("dds" if self.is_ours else f"dlt scd2, {self.name} files")
        return Contender(name, self.command(link), prepare, self._verify)

    def _expect(self, snapshot: Snapshot) -> None:
        before, self.holds = self.holds, snapshot
        self.total += int((before.versions != snapshot.versions).sum()) if before else snapshot.rows

    def _verify(self) -> str:
        is_open = "\"ValidTo\" = '2999-12-31 00:00+00'" if self.is_ours else "_dlt_valid_to IS NULL"
        query = f"""SELECT count(*), count(DISTINCT id::bigint) FILTER (WHERE {is_open}),
                    count(*) FILTER (WHERE {is_open}), sum(version) FILTER (WHERE {is_open})
                    FROM register.entities"""
        with connect(self.url) as connection:
            found = connection.execute(query).fetchone()
        rows, versions = self.holds.rows, int(self.holds.versions.sum())
        assert found == (self.total, rows, rows, versions), found
        return f"{self.total:,} rows of history"


def _bare_copy(stage: Bench, delivery: Path) -> Contender:
    url = stage.url("bare")

    def prepare() -> None:
        # The decimal comma would need a parser.
        kinds = {name: SQL_TYPES[kind].replace("numeric", "text") for name, kind in TYPES.items()}
        with connect(stage.new_database("bare")) as connection:
            connection.execute(
                f"CREATE TABLE t ({', '.join(f'{n} {k}' for n, k in kinds.items())})"
            )

    copy = "COPY t FROM STDIN (FORMAT csv, HEADER, DELIMITER ';')"
    command = f'unzip -p {delivery} | psql -q {url} -c "{copy}"'
    return Contender("unzip and COPY", command, prepare, lambda: "no history, no checks")


def _write_files(stage: Bench, *snapshots: Snapshot) -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda snapshot: snapshot.file(stage.folder), snapshots))


def _latest(targets: Sequence[Target]) -> Snapshot:
    """What an earlier part has left in these targets, or else a first load."""
    latest = targets[0].holds or Snapshot()
    for target in targets:
        target.start_from(latest)
    return latest


def first_load(stage: Bench, targets: Sequence[Target]) -> None:
    _write_files(stage, first := Snapshot(), first.later(1))
    contenders = [target.contender([first] * ROUNDS, first=True) for target in targets]
    title = f"Import, {ROWS:,} rows by {len(TYPES)} columns: first load"
    stage.compare(title, [*contenders, _bare_copy(stage, first.file(stage.folder))])


def next_load(stage: Bench, targets: Sequence[Target]) -> None:
    snapshots = list(map(_latest(targets).later, range(1, ROUNDS + 1)))
    _write_files(stage, *snapshots)
    title = f"Import, {ROWS:,} rows by {len(TYPES)} columns: 2% changed"
    stage.compare(title, [target.contender(snapshots) for target in targets])


def every_row(stage: Bench, targets: Sequence[Target]) -> None:
    """Each round begins after a first load, so that all of them do the same work."""
    _write_files(stage, first := Snapshot(), changed := first.later(50))

    def contender(target: Target) -> Contender:
        once = target.contender([changed] * ROUNDS)
        return replace(once, prepare=lambda: (target.start_from(first), once.prepare()))

    title = f"Import, {ROWS:,} rows by {len(TYPES)} columns: every row changed"
    stage.compare(title, list(map(contender, targets)))


def shapes(stage: Bench, targets: Sequence[Target]) -> None:
    latest, other = _latest(targets[:1]), Target(stage, "other")
    # 13 of the 60 columns are typed.
    _write_files(stage, changed := latest.later(50), bad := Snapshot(bad=6 / 13))
    in_chunks = targets[0].contender([changed], name="dds, in chunks", file="transactional")
    stage.compare(f"Import, {ROWS:,} rows: every row changed", [in_chunks], rounds=1)
    contenders = [
        other.contender([bad], first=True, name="first load"),
        other.contender([bad], name="the same file again"),
    ]
    stage.compare(f"Import, {ROWS:,} rows: a tenth of all fields bad", contenders, rounds=1)


def history(stage: Bench, targets: Sequence[Target]) -> None:
    first, short, long = Snapshot(rows=ROWS // 10), Target(stage, "other"), Target(stage, "long")
    short.start_from(first)
    long.start_from(first)
    for snapshot in [first.later(50), first] * 4:
        long.load(snapshot)
    contenders = [
        short.contender([first.later(1)], name="after the first load"),
        long.contender([first.later(1)], name="after the changes of 400 such deliveries"),
    ]
    stage.compare(f"Import, {first.rows:,} rows: 2% changed, by history", contenders, rounds=1)


def ten_times(stage: Bench, targets: Sequence[Target]) -> None:
    """The larger file has 2 GB."""
    sizes = {Target(stage, f"size{n}"): Snapshot(rows=scaled(170_000) * n) for n in (1, 10)}
    _write_files(stage, *(first.later(step) for first in sizes.values() for step in (0, 1)))
    for step, title in enumerate(("first load", "2% changed")):
        contenders = [
            target.contender([first.later(step)], first=not step, name=f"{first.rows:,} rows")
            for target, first in sizes.items()
        ]
        stage.compare(f"Import at ten times the size: {title}", contenders, rounds=1)


class Register:
    """About 150 bytes a row. Each day changes another 1% of the rows."""

    def __init__(self, stage: Bench, rows: int) -> None:
        self.stage, self.rows, self.url = stage, rows, stage.url("dated")
        self.project, self.inbox = stage.folder / "dated", stage.folder / "dated/var/inbox/register"
        chance, vocabularies = np.random.default_rng(3), _vocabularies(0)
        self.ids = pa.array(np.arange(rows) * 2_654_435_761 % 10**11 + 10**11).cast(pa.string())
        fields = [vocabularies[k].take(chance.integers(_VARIETY, size=rows)) for k in NARROW_KINDS]
        self._rest = pc.binary_join_element_wise(
            pc.binary_join_element_wise(*fields, ";"), "", "\n"
        )
        self.turns = chance.permutation(rows) % 100

    def versions(self, day: int) -> np.ndarray:
        return (self.turns + day) // 100

    def write(self, folder: Path, day: int) -> Path:
        versions = pa.array(self.versions(day)).cast(pa.string())
        lines = pc.binary_join_element_wise(self.ids, versions, self._rest, ";")
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{FIRST_DAY + day}.csv"
        path.write_bytes(f"{';'.join(NARROW_TYPES)}\n".encode() + bytes_of(lines))
        return path

    def reset(self) -> None:
        shutil.rmtree(self.project, ignore_errors=True)
        columns = {name: {"type": kind} for name, kind in NARROW_TYPES.items()}
        columns["id"]["on_error"] = "fail"
        file = {"table": "entities", "key": ["id"], "columns": columns}
        layout = {"delivery_date": {"name_format": "%Y-%m-%d"}, "files": {"entities.csv": file}}
        files = {
            "config/importers/register/layout.yaml": json.dumps(layout | {"timezone": "UTC"}),
            "config/importers/register/config.properties": "sdm.stabilizationPeriod=0",
        }
        self.stage.project("dated", files, self.stage.new_database("dated"))

    def verify(self, url: str, days: int, start: str, end: str) -> str:
        """Count the versions, and read the middle day back."""
        middle = f"'{FIRST_DAY + days // 2} 00:00Z'"
        held = f"FILTER (WHERE {start} <= {middle} AND coalesce({end} > {middle}, true))"
        query = f"SELECT count(*), count(*) {held}, sum(version) {held} FROM register.entities"
        with connect(url) as connection:
            found = connection.execute(query).fetchone()
        total = self.rows + int(self.versions(days - 1).sum())
        assert found == (total, self.rows, int(self.versions(days // 2).sum())), found
        return f"{total:,} rows of history"


def folder(stage: Bench, targets: Sequence[Target]) -> None:
    register, work = Register(stage, scaled(100_000)), stage.folder / "dlt_dated"
    files = [register.write(stage.folder / "snapshots", day) for day in range(SNAPSHOTS)]

    def link(into: Path) -> None:
        into.mkdir(parents=True)
        for file in files:
            (into / file.name).hardlink_to(file)

    def prepare_ours() -> None:
        register.reset()
        link(register.inbox)

    def prepare_peer() -> None:
        shutil.rmtree(work, ignore_errors=True)
        stage.new_database("dlt_dated")
        link(work / "in")

    url, types = stage.url("dlt_dated"), json.dumps(NARROW_TYPES)
    contenders = [
        Contender(
            "dds",
            dds(register.project, "import", "run", "register"),
            prepare_ours,
            partial(register.verify, register.url, SNAPSHOTS, '"ValidFrom"', '"ValidTo"'),
        ),
        Contender(
            "dlt scd2, csv files, in one process",
            [peer_python(), PEER, work / "in", url, work, types, "csv"],
            prepare_peer,
            partial(register.verify, url, SNAPSHOTS, "_dlt_valid_from", "_dlt_valid_to"),
        ),
    ]
    title = f"Import, {SNAPSHOTS} dated snapshots of {register.rows:,} rows by {len(NARROW_TYPES)}"
    stage.compare(f"{title} columns, 1% changed", contenders)
    shutil.rmtree(stage.folder / "snapshots")


def reading(stage: Bench, targets: Sequence[Target]) -> None:
    """The first and the last of 901 days are imported. SQL writes the versions between them."""
    register, days = Register(stage, scaled(1_000_000)), 900
    register.reset()
    run = dds(register.project, "import", "run", "register")
    measure([*run, register.write(stage.folder / "ends", days - 1)])
    with connect(register.url) as connection:
        _fill_past(connection, register, days - 1)
    # It also builds the indexes again.
    measure([*run, register.write(stage.folder / "ends", days)])
    with connect(register.url) as connection:
        connection.execute("VACUUM ANALYZE register.entities")
        total, key = connection.execute(
            "SELECT count(*), max(id) FROM register.entities"
        ).fetchone()
    answer, changed = stage.folder / "answer.json", register.rows // 100

    def asking(name: str, field: str, count: int, *arguments: object) -> Contender:
        def verify() -> str:
            assert abs(len(json.loads(answer.read_text())[field]) - count) <= 1
            return f"{count:,} {field}"

        line = shlex.join(dds(register.project, "import", *arguments, "--json"))
        return Contender(name, f"{line} > {answer}", verify=verify)

    middle = ["--from", FIRST_DAY + days // 2, "--to", FIRST_DAY + days // 2 + 1]
    contenders = [
        asking("one key's history", "versions", 10, "history", "register", "entities", key),
        asking("diff of the last delivery", "changes", changed, "diff", "register"),
        asking("diff of an old delivery", "changes", changed, "diff", "register", *middle),
    ]
    stage.compare(f"Reading a history of {total:,} versions, with start-up", contenders)


def _fill_past(connection: Connection, register: Register, day: int) -> None:
    """Give each open row the versions that the days up to `day` would have left."""
    indexes = "SELECT indexname FROM pg_indexes WHERE schemaname = 'register'"
    for (index,) in connection.execute(indexes).fetchall():
        connection.execute(f'DROP INDEX register."{index}"')
    others = ", ".join(list(NARROW_TYPES)[2:])
    connection.execute("CREATE TEMP TABLE turns (id text, turn integer)")
    turns = pa.record_batch({"id": register.ids, "turn": register.turns})
    copy_batches(connection, sql.Identifier("turns"), [turns])
    date = f"'{FIRST_DAY} 00:00Z'::timestamptz + interval '24 h' * "
    connection.execute(f"""
        BEGIN;
        CREATE TEMP TABLE latest AS SELECT * FROM register.entities JOIN turns USING (id);
        TRUNCATE register.entities;
        INSERT INTO register.entities
        SELECT id, n, {others}, id, {date} greatest(n * 100 - turn, 0),
            CASE WHEN n = version THEN "ValidTo" ELSE {date} (n * 100 + 100 - turn) END, now()
        FROM generate_series(0, {day // 100 + 1}) n JOIN latest ON n <= version;
        COMMIT""")


def main(*names: str) -> None:
    usual = (first_load, next_load, every_row, folder, reading)
    parts = {part.__name__: part for part in (*usual, shapes, history, ten_times)}
    with bench() as stage:
        targets = [Target(stage, name) for name in ("ours", *_DLT_FORMATS)]
        for name in names or [part.__name__ for part in usual]:
            parts[name](stage, targets)


if __name__ == "__main__":
    main(*sys.argv[1:])
