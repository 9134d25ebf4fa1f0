"""Three snapshots of a register, of which the second comes last."""

import shutil
from functools import partial

from benchmarks.features.trial import DAGSTER, Trial

SNAPSHOT = """
    SELECT n AS id, 'Ward ' || n AS name, md5(n::text) AS note, (n + {day}) / 50 AS beds
    FROM generate_series(1, {rows}) n"""
LAYOUT = """
    delivery_date: {name_format: "units-%Y-%m-%d"}
    files: {"*.csv": {table: units, key: [id], columns: {id: {type: integer},
        name: {type: text}, note: {type: text}, beds: {type: integer}}}}"""
DELIVERIES = {
    "A first delivery": "units-2024-01-01.csv",
    "One with 4% changed": "units-2024-01-03.csv",
    "One slotted in between": "units-2024-01-02.csv",
}
_CHANGES, _HISTORY, _UNDO = "A delivery's changes", "A key's history", "Undoing a delivery"


def prepare(trial: Trial) -> None:
    for day, name in enumerate(sorted(DELIVERIES.values())):
        trial.save(name, SNAPSHOT.format(rows=trial.rows, day=day))
    for name in ("register", "heir", "sensed"):
        trial.write(f"importers/{name}/layout.yaml", LAYOUT)
    trial.write("importers/sensed/config.properties", "sdm.stabilizationPeriod=0")


def by_command(trial: Trial) -> None:
    trial.command("`import layout`", "import", "layout", trial.root / min(DELIVERIES.values()))
    for title, name in DELIVERIES.items():
        trial.command(title, "import", "run", "register", trial.root / name)
        _verify(trial, "register")
    trial.command(_CHANGES, "import", "diff", "register", "--json")
    trial.command(_HISTORY, "import", "history", "register", "units", 49)
    trial.command(_UNDO, "import", "undo", "register", "--yes")
    adopt = ["heir", "units", "--from-table", "register.units"]
    trial.command("`import adopt` from PostgreSQL", "import", "adopt", *adopt)
    _verify(trial, "heir")


def while_live(trial: Trial) -> None:
    for title, name in DELIVERIES.items():
        inbox = trial.root / "var/inbox/sensed"
        trial.until_run_ends(title, DAGSTER, partial(shutil.move, trial.root / name, inbox))
        _verify(trial, "sensed")
    page, run = "/dds/importers/sensed", trial.last_run
    trial.page("An importer", page)
    trial.page(_CHANGES, f"{page}/deliveries/{run}", shows="beds")
    trial.page(_HISTORY, f"{page}/history?key=49", shows="Ward 49")
    trial.page(_UNDO, f"{page}/undo", {"run": run})


def _verify(trial: Trial, schema: str) -> None:
    query = f'SELECT count(*) FROM {schema}.units WHERE "ValidTo" > now()'
    assert trial.value(query) == trial.rows
