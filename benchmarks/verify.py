"""`dds gateway verify` against reladiff, on equal tables and with scattered differences.

`python -m benchmarks.verify`
"""

import json
import shlex
from pathlib import Path

from benchmarks.harness import Bench, Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import connect

# Six tenants by four years, with other columns than the ledger on which the gateway was tuned.
TABLE = """CREATE TABLE entries AS SELECT n::bigint AS id, 1 + h % 6 AS tenant,
        date '2021-01-01' + (n::bigint * 1460 / {rows})::integer AS posted,
        ('B' || n / 4)::varchar(20) AS voucher, (1000 + h % 7000)::varchar(10) AS account,
        (h % 5000000 / 100.0 * (n % 2))::numeric(16,2) AS debit,
        (h % 5000000 / 100.0 * (1 - n % 2))::numeric(16,2) AS credit,
        NULLIF(h % 25, 0) AS project, h % 3 = 0 AS cleared, 'CHF'::varchar(3) AS currency,
        'Posting ' || left(md5(n::text), 8 + h % 24) AS memo, 'user' || h % 30 AS clerk,
        timestamp '2021-01-01' + n * interval '25 s' AS entered, n::bigint AS version
    FROM generate_series(1, {rows}) n, LATERAL (SELECT hashint4(-n) & 2147483647 AS h) seeded"""
SCATTER = """UPDATE entries SET memo = memo || '.'
    WHERE id IN (SELECT id FROM entries ORDER BY hashint8(id) LIMIT {count})"""


def contenders(stage: Bench, root: Path, source: str, target: str, count: int) -> list[Contender]:
    """Each must name exactly the `count` changed rows."""
    output = stage.folder / "differences"

    def ours() -> None:
        answer = json.loads(output.read_text())
        assert (answer["equal"], len(answer["differences"])) == (not count, count)

    def theirs() -> None:
        # It wraps long lines.
        assert sum(line.startswith("+ ") for line in output.read_text().splitlines()) == count

    with connect(source) as connection:
        names = [column.name for column in connection.execute("TABLE entries LIMIT 0").description]
    reladiff = peer_python().with_name("reladiff")
    peer = [reladiff, source, "entries", target, "staging.entries", "-k", "id", "-j", "2"]
    peer += [word for name in names[1:] for word in ("-c", name)]
    verify = shlex.join(dds(root, "gateway", "verify", "erp", "--json"))
    return [
        Contender("dds", f"{verify} > {output}; test $? = {int(count > 0)}", verify=ours),
        Contender("reladiff", f"{shlex.join(map(str, peer))} > {output}", verify=theirs),
    ]


def main() -> None:
    rows, count = scaled(5_000_000), scaled(1000)
    with bench() as stage:
        source, target = stage.new_database("source"), stage.new_database("target")
        gateway = {
            "source_id": 1,
            "source": {"kind": "sql", "url": source},
            "tenants": {"column": "tenant"},
            "datasets": {"books": {"entries": {"date_column": "posted"}}},
        }
        root = stage.project("verify", {"config/gateways/erp.json": json.dumps(gateway)}, target)
        with connect(source) as erp, connect(target) as staging:
            erp.execute(TABLE.format(rows=rows))
            erp.execute("ALTER TABLE entries ADD PRIMARY KEY (id)")
            erp.execute("VACUUM ANALYZE entries")
            measure(dds(root, "gateway", "run", "erp"))
            # reladiff asks for ranges of keys, so it gets an index. We use none.
            staging.execute("CREATE INDEX ON staging.entries (id)")
            staging.execute("VACUUM ANALYZE staging.entries")
            title = f"Verifying {rows:,} rows"
            stage.compare(f"{title}, all equal", contenders(stage, root, source, target, 0))
            erp.execute(SCATTER.format(count=count))
            erp.execute("VACUUM ANALYZE entries")
            scattered = contenders(stage, root, source, target, count)
            stage.compare(f"{title} with {count:,} scattered differences", scattered)


if __name__ == "__main__":
    main()
