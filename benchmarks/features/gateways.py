"""A journal in PostgreSQL, and bookings in files."""

import gzip
from itertools import product

from benchmarks.features.trial import Trial
from benchmarks.harness import dds, measure

JOURNAL = """
    CREATE TABLE journal AS SELECT n AS id, n % 3 AS company, date '2022-01-01' + n % 1000 AS day,
        'payee ' || n % 5000 AS payee, md5(n::text) AS note, (n / 7.0)::numeric(12, 2) AS amount
    FROM generate_series(1, {rows}) n;
    ALTER TABLE journal ADD PRIMARY KEY (id); ANALYZE"""
BOOKINGS = """
    SELECT n / 2 AS document, to_char(date '2024-01-01' + n / 2 % 300, 'DD.MM.YYYY') AS day,
        n / 2 || ',50' AS amount, CASE n % 2 WHEN 0 THEN 'S' ELSE 'H' END AS side
    FROM generate_series(2, {rows} + 1) n"""
AUDIT_COLUMNS = {"document": "Numeric", "day": "Date", "amount": "Numeric", "side": "AlphaNumeric"}
FIRST_LOADS = {
    "erp": "A first load",
    "hashed": "The same with a hashed column",
    "lake": "The same with a Parquet copy",
    "mart": "The same with a SQLite copy",
    "store": "The same with a PostgreSQL copy",
    "audit": "An audit export, balanced by document",
    "packed": "The same as CSV in gzip",
}
# Each way has gateways of its own, so that each has a first load.
_BY_COMMAND, _BY_DAGSTER, _BY_PAGE = _SUFFIXES = ("1", "2", "3")
_NIGHT, _VERIFY = "A refresh with 0.1% changed", "A verification"


def prepare(trial: Trial) -> None:
    trial.sql(JOURNAL.format(rows=trial.rows))
    _save_bookings(trial)
    for kind, suffix in product(FIRST_LOADS, _SUFFIXES):
        name = kind + suffix
        is_files = kind in ("audit", "packed")
        settings = _of_files(kind) if is_files else _of_journal(trial, kind, name)
        trial.write(
            f"gateways/{name}.yaml", f"{{source_id: 1, target: {{schema: {name}}}, {settings}}}"
        )


def _of_journal(trial: Trial, kind: str, name: str) -> str:
    rule = ", hash_columns: [payee]" * (kind == "hashed")
    copies = {
        "lake": f"{{kind: parquet, path: {name}}}",
        "mart": f'{{kind: sql, url: "sqlite:///{name}.db"}}',
        "store": f'{{kind: sql, url: "{trial.url}", schema: {name}_copy}}',
    }
    return f"""source: {{kind: sql, url: "{trial.source}"}}, tenants: {{column: company}},
        hash_key: a key that guards nothing but a benchmark, copies: [{copies.get(kind, "")}],
        datasets: {{books: {{journal: {{date_column: day{rule}}}}}}}"""


def _of_files(kind: str) -> str:
    table = "date_column: day, balance: [{amount: amount, indicator: side, per: document}]"
    table += ", files: bookings.csv.gz" * (kind == "packed")
    source = f"{{kind: {'gdpdu' if kind == 'audit' else 'files'}, path: {kind}}}"
    return f"source: {source}, datasets: {{books: {{bookings: {{{table}}}}}}}"


def _save_bookings(trial: Trial) -> None:
    """As an audit export, and as a packed CSV file."""
    path = trial.save("audit/bookings.csv", BOOKINGS.format(rows=trial.rows))
    (trial.root / "packed").mkdir()
    (trial.root / "packed/bookings.csv.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    columns = "".join(
        f"<VariableColumn><Name>{name}</Name><{kind}/></VariableColumn>"
        for name, kind in AUDIT_COLUMNS.items()
    )
    path.with_name("index.xml").write_text(f"""<DataSet><Media><Table>
        <URL>bookings.csv</URL><Name>bookings</Name><VariableLength>
        <RecordDelimiter>&#10;</RecordDelimiter>{columns}</VariableLength>
        </Table></Media></DataSet>""")


def by_command(trial: Trial) -> None:
    for kind, title in FIRST_LOADS.items():
        trial.command(title, "gateway", "run", kind + _BY_COMMAND)
        _verify(trial, kind + _BY_COMMAND)
    erp = f"erp{_BY_COMMAND}"
    _edit(trial, erp)
    trial.command("A dry run with 0.1% changed", "gateway", "run", erp, "--dry-run")
    trial.command(_NIGHT, "gateway", "run", erp)
    _verify_edit(trial, erp)
    trial.command("Its changes", "gateway", "changes", erp)
    trial.command(_VERIFY, "gateway", "verify", erp, "--report", trial.root / "report.html")
    trial.command("Closing a year", "gateway", "close", erp, "--year", 2022)
    purge = [f"hashed{_BY_COMMAND}", "--tenant", 1, "--yes"]
    trial.command("Purging a tenant", "gateway", "purge", *purge)
    # Or the platform would find the tables, and reload its definitions in mid-measurement.
    for kind, suffix in product(FIRST_LOADS, (_BY_DAGSTER, _BY_PAGE)):
        measure(dds(trial.root, "gateway", "inventory", kind + suffix))


def while_live(trial: Trial) -> None:
    for kind, title in FIRST_LOADS.items():
        trial.dagster(title, f"gateway_{kind}{_BY_DAGSTER}")
        _verify(trial, kind + _BY_DAGSTER)
        trial.button(title, f"/dds/gateways/{kind}{_BY_PAGE}/refresh", {})
        _verify(trial, kind + _BY_PAGE)
    job, page = f"gateway_erp{_BY_DAGSTER}", f"/dds/gateways/erp{_BY_PAGE}"
    _edit(trial, "night")
    trial.dagster(_NIGHT, job)
    _verify_edit(trial, f"erp{_BY_DAGSTER}", "night")
    trial.button(_NIGHT, f"{page}/refresh", {})
    _verify_edit(trial, f"erp{_BY_PAGE}", "night")
    trial.page("Its changes", f"/dds/runs/{trial.last_run}")
    trial.dagster(_VERIFY, job, **{f"{job}__refresh": {"verify": True}})
    trial.button(_VERIFY, f"{page}/verify", {})
    trial.page("Its report", f"/dds/runs/{trial.last_run}/report")
    trial.page("A gateway with a copy", f"/dds/gateways/mart{_BY_PAGE}")
    trial.page("Reopening a year", f"/dds/gateways/erp{_BY_COMMAND}/reopen", {"year": 2022})
    trial.sql("DELETE FROM journal WHERE company = 1")
    measure(dds(trial.root, "gateway", "inventory", f"hashed{_BY_PAGE}"))
    trial.page("Purging a tenant", f"/dds/gateways/hashed{_BY_PAGE}/purge?tenant=1", {})


def _edit(trial: Trial, note: str) -> None:
    trial.sql(f"UPDATE journal SET note = '{note}' WHERE id % 1000 = 1")


def _verify(trial: Trial, name: str) -> None:
    table = "bookings" if name.startswith(("audit", "packed")) else "journal"
    assert trial.value(f"SELECT count(*) FROM {name}.{table}") == trial.rows


def _verify_edit(trial: Trial, name: str, note: str = "") -> None:
    edited = trial.value(f"SELECT count(*) FROM {name}.journal WHERE note = '{note or name}'")
    assert edited == len(range(1, trial.rows + 1, 1000))
