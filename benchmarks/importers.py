"""A register of 500,000 rows by 60 columns, against dlt's `scd2` and a bare COPY.

Arguments choose the parts: first_load and next_load (the default), shapes, history, memory.
"""

import json
import shutil
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import Bench, Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import connect
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.columns import SQL_TYPES

ROWS = scaled(500_000)
PEER = Path(__file__).with_name("peers") / "dlt_scd2.py"
KINDS = ["date"] * 5 + ["integer"] * 4 + ["decimal"] * 2 + ["boolean"] * 2 + ["text"] * 45
TYPES = {"id": "text", "version": "integer"} | {f"{k}_{n}": k for n, k in enumerate(KINDS)}
_STEP, _VARIETY = 20_000, 5000
_WORDS = ("region", "sygehus", "klinik", "læge", "afdeling", "center", "Århus", "vej", "hus")

Versions = Callable[[np.ndarray], np.ndarray]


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


def write_delivery(path: Path, rows: int, versions: Versions, bad: float = 0) -> Path:
    """About 1.2 KB a row. `bad` is the share of typed fields that cannot be parsed."""
    chance = np.random.default_rng(1)
    vocabularies = {kind: _vocabulary(kind, chance, bad) for kind in dict.fromkeys(KINDS)}
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("entities.csv", "w", force_zip64=True) as file,
    ):
        file.write(f"{';'.join(TYPES)}\r\n".encode("utf-8-sig"))
        for start in range(0, rows, _STEP):
            numbers = np.arange(start, min(start + _STEP, rows))
            ids = numbers * 2_654_435_761 % 10**11 + 10**11
            fields = [pa.array(values).cast(pa.string()) for values in (ids, versions(numbers))]
            fields += [
                vocabularies[kind].take(chance.integers(_VARIETY, size=len(ids))) for kind in KINDS
            ]
            lines = pc.binary_join_element_wise(*fields, ";")
            file.write(bytes_of(pc.binary_join_element_wise(lines, "\r\n", "")))
    return path


def after(deliveries: int) -> Versions:
    """Each delivery changes another 2% of the rows."""
    return lambda numbers: (numbers % 50 + deliveries) // 50


class Target:
    """A database and a folder: ours, or dlt's by the format of its load files."""

    def __init__(self, stage: Bench, name: str) -> None:
        self.stage, self.name = stage, name
        self.url, self.folder = stage.url(name), stage.folder / name

    def reset(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.stage.new_database(self.name)
        if self.name == "ours":
            columns = {name: {"type": kind} for name, kind in TYPES.items()}
            columns["id"]["on_error"] = "fail"
            file = {"table": "entities", "key": ["id"], "columns": columns}
            layout = json.dumps({"files": {"entities.csv": file}})
            self.stage.project("ours", {"config/importers/register/layout.yaml": layout}, self.url)

    def command(self, delivery: Path) -> list[object]:
        if self.name == "ours":
            return [*dds(self.folder, "import", "run", "register", delivery)]
        return [peer_python(), PEER, delivery, self.url, self.folder, json.dumps(TYPES), self.name]

    def start_from(self, delivery: Path) -> None:
        self.reset()
        measure(self.command(delivery))
        self.settle()

    def settle(self) -> None:
        """What autovacuum does between two nightly deliveries."""
        with connect(self.url) as connection:
            connection.execute("VACUUM ANALYZE")

    def verify(self, total: int, rows: int, versions: Versions) -> None:
        is_open = (
            "\"ValidTo\" = '2999-12-31 00:00+00'"
            if self.name == "ours"
            else "_dlt_valid_to IS NULL"
        )
        query = f"""SELECT count(*), count(DISTINCT id) FILTER (WHERE {is_open}),
                    count(*) FILTER (WHERE {is_open}), sum(version) FILTER (WHERE {is_open})
                    FROM register.entities"""
        with connect(self.url) as connection:
            found = connection.execute(query).fetchone()
        assert found == (total, rows, rows, int(versions(np.arange(rows)).sum())), found

    def contender(
        self, before: Path | None, delivery: Path, total: int, versions: Versions, rows: int = ROWS
    ) -> Contender:
        return Contender(
            "dds" if self.name == "ours" else f"dlt scd2, {self.name} files",
            self.command(delivery),
            partial(self.start_from, before) if before else self.reset,
            partial(self.verify, total, rows, versions),
        )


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


def _everyone(stage: Bench) -> list[Target]:
    return [Target(stage, name) for name in ("ours", "csv", "parquet")]


def first_load(stage: Bench, first: Path) -> None:
    contenders = [target.contender(None, first, ROWS, after(0)) for target in _everyone(stage)]
    title = f"Import, {ROWS:,} rows by {len(TYPES)} columns: first load"
    stage.compare(title, [*contenders, _bare_copy(stage, first)])


def next_load(stage: Bench, first: Path) -> None:
    second = write_delivery(stage.folder / "second.zip", ROWS, after(1))
    total = ROWS + int(after(1)(np.arange(ROWS)).sum())
    stage.compare(
        f"Import, {ROWS:,} rows by {len(TYPES)} columns: 2% changed",
        [target.contender(first, second, total, after(1)) for target in _everyone(stage)],
    )


def shapes(stage: Bench, first: Path) -> None:
    ours, dlt = Target(stage, "ours"), Target(stage, "csv")
    changed = write_delivery(stage.folder / "changed.zip", ROWS, after(50))
    stage.compare(
        "Import: every row changed",
        [target.contender(first, changed, 2 * ROWS, after(50)) for target in (ours, dlt)],
    )
    chunked = Path(shutil.copy(changed, stage.folder / "transactional.zip"))
    stage.compare(
        "Import: every row changed, transactional",
        [ours.contender(first, chunked, 2 * ROWS, after(50))],
    )
    bad = write_delivery(stage.folder / "bad.zip", ROWS, after(0), bad=6 / 13)
    stage.compare("Import: a tenth of all fields bad", [ours.contender(None, bad, ROWS, after(0))])
    stage.compare("Import: the same bad file again", [ours.contender(bad, bad, ROWS, after(0))])


def history(stage: Bench, first: Path) -> None:
    ours, rows, seconds = Target(stage, "ours"), ROWS // 10, []
    ours.reset()
    for number in range(101):
        delivery = write_delivery(stage.folder / "next.zip", rows, after(number))
        seconds.append(measure(ours.command(delivery))[0])
    ours.verify(rows + int(after(100)(np.arange(rows)).sum()), rows, after(100))
    early, late = np.median(seconds[1:6]), np.median(seconds[-5:])
    print(f"\n{rows:,} rows, 2% changed: deliveries 2-6 take {early:.2f} s, 97-101 {late:.2f} s.")


def memory(stage: Bench, first: Path) -> None:
    ours, rows = Target(stage, "ours"), scaled(1_700_000)
    large = [write_delivery(stage.folder / f"large{n}.zip", rows, after(n)) for n in (0, 1)]
    size = zipfile.ZipFile(large[0]).getinfo("entities.csv").file_size / 1e9
    total = rows + int(after(1)(np.arange(rows)).sum())
    loads = {
        "first load": ours.contender(None, large[0], rows, after(0), rows),
        "2% changed": ours.contender(large[0], large[1], total, after(1), rows),
    }
    for title, contender in loads.items():
        stage.compare(f"Import, {size:.1f} GB of CSV: {title}", [contender])


def main(*parts: str) -> None:
    known = {part.__name__: part for part in (first_load, next_load, shapes, history, memory)}
    with bench() as stage:
        first = write_delivery(stage.folder / "first.zip", ROWS, after(0))
        for part in parts or ["first_load", "next_load"]:
            known[part](stage, first)


if __name__ == "__main__":
    main(*sys.argv[1:])
