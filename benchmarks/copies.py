"""A Parquet copy of a staging table against DuckDB's COPY from PostgreSQL.

`python -m benchmarks.copies`
"""

import json
import shutil
from pathlib import Path

import duckdb

from benchmarks.gateways import LEDGER, TOTALS, generate
from benchmarks.harness import Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import connect

PEER = Path(__file__).parent / "peers" / "copy_duckdb.py"
COPIES = [{"kind": "parquet", "path": "lake"}]


def main() -> None:
    with bench() as stage:
        rows = scaled(5_000_000)
        source, expected = generate(stage, "ledger", rows)
        target = stage.new_database("target")
        gateway = {
            "source_id": 1,
            "source": {"kind": "sql", "url": source},
            "tenants": {"column": "tenant"},
            "datasets": {"books": LEDGER},
        }
        file = "config/gateways/erp.json"
        root = stage.project("copies", {file: json.dumps(gateway)}, target)
        measure(dds(root, "gateway", "run", "erp"))
        (root / file).write_text(json.dumps(gateway | {"copies": COPIES}))
        lake, command = root / "lake", dds(root, "gateway", "copy", "erp")

        def sql(query: str) -> None:
            with connect(target) as connection:
                connection.execute(query)

        def empty() -> None:
            shutil.rmtree(lake, ignore_errors=True)
            sql("TRUNCATE staging._dds_copied_slices, staging._dds_copied_tables")

        def remark() -> str:
            files = f"read_parquet('{lake}/**/*.parquet')"
            [found] = duckdb.sql(TOTALS.replace("::numeric", "").format(files)).fetchall()
            assert found[0] == expected[0], found
            size = sum(path.stat().st_size for path in lake.rglob("*.parquet")) / 2**20
            return f"{size:.0f} MB" + ("" if found == expected else ", loses digits")

        def verify() -> str:
            text = remark()
            assert "loses" not in text
            return text

        def lose_one() -> None:
            measure(command)
            next(lake.rglob("*.parquet")).unlink()

        sql("VACUUM ANALYZE")
        peer = Contender("DuckDB", [peer_python(), PEER, target, lake], empty, remark)
        title = f"Parquet copy of {rows:,} rows in 20 slices"
        stage.compare(title, [Contender("dds", command, empty, verify), peer])
        empty()
        later = [
            Contender("one slice to write", command, lose_one, verify),
            Contender("nothing to write", command, verify=verify),
        ]
        stage.compare("The same copy on a later day", later)


if __name__ == "__main__":
    main()
