"""What may happen to a gateway. Each step has a seed of its own, so any of them can be left out."""

import time
from contextlib import contextmanager
from datetime import date
from random import Random

import pytest

from dds_pipelines.gateways.refresh.apply import _Refresh
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.sources.connector_source import ConnectorSource
from dds_pipelines.gateways.sources.sql.source import SqlSource
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines_tests.gateways.model.erp import (
    BY_TENANT,
    BY_YEAR,
    COLUMNS,
    DATASETS,
    TENANTS,
    YEARS,
    Selection,
    any_value,
)
from dds_pipelines_tests.gateways.model.sources import Postgres

# The moments at which a command is interrupted: before a call of one of these methods.
MOMENTS = {
    "taking stock": [(Comparison, "compare")],
    "noting the stock": [(Comparison, "note")],
    "reading": [(SqlSource, "extract"), (ConnectorSource, "extract")],
    "publishing": [(Committer, "publish")],
    "a later stage": [(Committer, "_run")],
    "recording": [(_Refresh, "_record")],
}
AFTER_READING = ("publishing", "a later stage", "recording")
PLACING = ("tenant", "day", "due")


def _table(world, random, among=tuple(COLUMNS)):
    """Most often a table with years, since most can go wrong there."""
    tables = [table for table in among if table in world.erp.tables]
    return random.choices(tables, [4 if table in BY_YEAR else 1 for table in tables])[0]


def _rows(world, random, table, count=1):
    rows = list(world.erp.tables[table].values())
    return random.sample(rows, count) if len(rows) >= count else []


def _change(world, table, row, **values):
    old = world.erp.slice_of(table, row)
    world.erp.change(table, row, **values)
    new = world.erp.slice_of(table, row | values)
    world.tell(f"source: {table} {row['id']} gets {', '.join(values)}: {old[1:]} -> {new[1:]}")


def insert(world, random):
    table = _table(world, random, [table for table in COLUMNS if table != "lines"])
    with world.editing() as erp:
        row = erp.add(random, table)
        world.tell(f"source: {row['id']} is new in {erp.slice_of(table, row)}")


def edit(world, random):
    table = _table(world, random)
    column = random.choice([c for c in COLUMNS[table] if c in ("note", "quantity", "amount")])
    with world.editing():
        for row in _rows(world, random, table):
            _change(world, table, row, **{column: any_value(random, column)})


def delete(world, random):
    """A header's lines stay, and then have no tenant and year."""
    table = _table(world, random)
    with world.editing() as erp:
        for row in _rows(world, random, table):
            world.tell(f"source: {row['id']} is deleted from {erp.slice_of(table, row)}")
            del erp.tables[table][row["id"]]


def move(world, random):
    table = _table(world, random, BY_TENANT)
    columns = [column for column in PLACING if column in COLUMNS[table]]
    with world.editing():
        for row in _rows(world, random, table):
            chosen = random.sample(columns, random.randint(1, len(columns))) if columns else []
            values = {c: any_value(random, c) if random.random() < 0.95 else None for c in chosen}
            for header in _rows(world, random, "headers") if table == "lines" else []:
                values = {"header_id": header["id"]}
            _change(world, table, row, **values)


def swap(world, random):
    """Two or three rows take each other's places, so that no count changes."""
    table = _table(world, random, BY_TENANT)
    columns = [column for column in (*PLACING, "header_id") if column in COLUMNS[table]]
    rows = _rows(world, random, table, random.choice([2, 2, 3]))
    with world.editing():
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
            _change(world, table, row, **{column: other[column] for column in columns})


def move_and_replace(world, random):
    """A row moves, and a new one with the same amounts takes its place."""
    table = _table(world, random, ["headers", "postings"])
    with world.editing() as erp:
        for row in _rows(world, random, table):
            _change(world, table, row, **{c: any_value(random, c) for c in PLACING})
            world.tell(f"source: {erp.add(random, table, **row)['id']} takes its place")


def renumber(world, random):
    """A row gets another key."""
    table = _table(world, random, ["postings", "lines", "accounts"])
    with world.editing() as erp:
        for row in _rows(world, random, table):
            del erp.tables[table][row["id"]]
            erp.last_id += 1
            erp.change(table, row | {"id": erp.last_id})
            world.tell(f"source: {table} {row['id']} becomes {erp.last_id}")


def restore(world, random):
    """A table is put back from the backup that was made after the first load."""
    if (table := _table(world, random)) not in world.erp.dropped:
        world.tell(f"source: {table} is restored")
        world.erp.tables[table] = dict(world.backup[table])
        world.create(table)


def compact(world, random):
    if (table := _table(world, random)) not in world.erp.dropped:
        world.tell(f"source and staging: {table} gets new storage")
        world.source.compact(table)
        world.project.sql(f"VACUUM FULL staging.{table}")


def long_transaction(world, random):
    """It writes before a run reads, and commits after that run has ended."""
    table = _table(world, random, ["postings", "headers"])
    with world.editing(before_commit=lambda: world.run()) as erp:
        for row in _rows(world, random, table):
            _change(world, table, row, note="late")
        world.tell(f"source: {erp.add(random, table)['id']} is new, and committed after the run")


def toggle_key(world, random):
    world.unkeyed ^= {_table(world, random)}
    world.had_keys = False
    world.tell(f"config: these tables have no key: {world.unkeyed}")
    world.configure()


def close_year(world, random):
    """Like `dds gateway close`, it takes a tenant-year that is staged as the source has it."""
    differing, shown = {place[1:] for place in world.differing()}, world.shown()
    differing |= {place[1:] for place, result in shown.items() if result != "passed"}
    equal = {place[1:] for place in world.staged() if place.tenant and place.year} - differing
    if equal and world.is_sound():
        world.closed.add(key := random.choice(sorted(equal)))
        world.tell(f"config: {key} is closed")
        world.configure()
        world.freeze()


def move_into_closed_year(world, random):
    close_year(world, random)
    table = _table(world, random, ["headers", "postings"])
    for tenant, year in sorted(world.closed)[:1]:
        with world.editing():
            for row in _rows(world, random, table):
                day = date(year, 9, 15)
                _change(world, table, row, tenant=tenant, day=day, due=day)
        world.run()


def move_out_of_closed_year(world, random):
    """The row changes another value too, and a new one takes its place."""
    close_year(world, random)
    table = _table(world, random, ["headers", "postings"])
    with world.editing() as erp:
        rows = erp.tables[table].values()
        for row in [row for row in rows if erp.slice_of(table, row)[1:] in world.closed][:1]:
            _change(world, table, row, **{c: any_value(random, c) for c in (*PLACING, "note")})
            erp.add(random, table, **row)
    random.choice([full_run, narrowed_run])(world, random)


def reopen(world, random=None):
    world.tell("config: all years are open")
    world.closed, world.frozen = set(), {}
    world.configure()


def undo(world, random):
    """The last edit is taken back, which restores the evidence of the time before it."""
    world.tell("source: the last edit is undone")
    earlier = world.before_last_edit
    with world.editing() as erp:
        erp.tables |= earlier


def empty(world, random):
    table = _table(world, random)
    world.tell(f"source: {table} is emptied")
    with world.editing() as erp:
        erp.tables[table].clear()


def close_tenant(world, random):
    tenant = random.choice(TENANTS)
    world.tell(f"source: all rows of the tenant {tenant} are deleted")
    with world.editing() as erp:
        erp.delete_tenant(tenant)


def unbalance(world, random):
    with world.editing() as erp:
        for row in _rows(world, random, "lines") if "lines" in erp.tables else []:
            _change(world, "lines", row, debit=row["debit"] + 1)


def drop(world, random):
    if (table := _table(world, random)) not in world.erp.dropped:
        world.tell(f"source: {table} is dropped")
        world.erp.dropped.add(table)
        world.source.drop(table)


def retype(world, random):
    if (table := _table(world, random)) not in world.erp.dropped:
        world.tell(f"source: quantity in {table} becomes text")
        world.erp.retyped.add(table)
        world.create(table)
        world.configure()


def mend(world, random=None):
    if world.is_sound():
        return
    world.tell("source: balances, types and tables are put right")
    with world.editing() as erp:
        for row in list(erp.tables.get("lines", {}).values()):
            erp.change("lines", row, debit=row["credit"])
    tables, erp.dropped, erp.retyped = sorted(erp.dropped | erp.retyped), set(), set()
    for table in tables:
        world.create(table)
    world.configure()


def _selection(random):
    kinds = {"tenants": TENANTS, "fiscal_years": YEARS, "datasets": sorted({*DATASETS.values()})}
    chosen = random.choice([[0], [1], [1], [0, 1], [0, 1], [2], [1, 2]])
    return Selection(
        **{
            kind: tuple(random.sample(values, random.choice([1, 1, 2])))
            for number, (kind, values) in enumerate(kinds.items())
            if number in chosen
        }
    )


def reconfigure(world, random):
    erp, choice = world.erp, random.choice(["start", "start", "headers", "postings", "select"])
    if choice == "start":
        erp.first_month = 7 if erp.first_month == 1 else 1
    elif choice == "select":
        erp.select = _selection(random) if erp.select == Selection() else Selection()
    else:
        erp.date_columns[choice] = "due" if erp.date_columns[choice] == "day" else "day"
    world.tell(f"config: years start in {erp.first_month}, {erp.date_columns}, {erp.select}")
    world.configure()


def tamper(world, random):
    """Someone else writes to staging. An inserted row has a key of its own."""
    table = _table(world, random)
    rows = [(p, int(r[0])) for p, rows in world.staged().items() if p.table == table for r in rows]
    place, key = random.choice(sorted(rows, key=lambda row: row[1]) or [(None, 0)])
    name, row = f"staging.{table}", f"WHERE id = {key}"
    copy = f"jsonb_populate_record(t, jsonb_build_object('id', {-random.randint(1, 10**9)}))"
    statements = [
        f"UPDATE {name} SET note = 'tampered' {row}",
        f"UPDATE {name} SET quantity = quantity + 1 {row}",
        f"DELETE FROM {name} {row}",
        f"INSERT INTO {name} SELECT ({copy}).* FROM {name} t {row}",
        f"TRUNCATE {name}",
    ]
    if table in BY_YEAR:
        statements.append(f"UPDATE {name} SET _fiscal_year = {random.choice(YEARS)} {row}")
    statement = random.choice(statements)
    world.tell(f"staging: {statement}  ({place})")
    world.project.sql(statement)
    world.freeze()


def full_run(world, random, **how):
    options = random.choice([[]] * 5 + [["--force"], ["--failed"], ["--accept-loss", "all"]])
    world.run(None, *options, **how)


def narrowed_run(world, random, **how):
    world.run(_selection(random), *random.choice([[]] * 5 + [["--force"]]), **how)


def inventory(world, random, **how):
    world.inventory(**how)


def verify(world, random):
    if world.is_sound():
        world.verify()


@contextmanager
def interrupted(world, moment, other_work):
    """The other work happens once, inside the block's command, if that reaches the moment."""
    calls_left = 2 if moment in ("reading", "a later stage") else 1
    failures = []

    def before(method):
        def call(*arguments, **keywords):
            nonlocal calls_left
            calls_left -= 1
            if calls_left == 0:
                try:
                    with world.paused(moment, has_read=moment in AFTER_READING):
                        other_work()
                except Exception as error:
                    # The command would take it for its own failure.
                    failures.append(error)
            return method(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in MOMENTS[moment]:
            patch.setattr(owner, name, before(getattr(owner, name)))
        yield
    if failures:
        raise failures[0]


def overlap(world, random):
    """The source moves on during a command, and a second command overtakes the first."""
    outer = random.choice([full_run, full_run, narrowed_run, narrowed_run, inventory])
    inner = [*_draw(random, EDITS | MEDDLING, random.randint(1, 2)), *_draw(random, COMMANDS, 1)]
    moments = list(MOMENTS)[:2] if outer is inventory else list(MOMENTS)
    with interrupted(world, random.choice(moments), lambda: play(world, inner)):
        outer(world, random, is_disturbed=True)


def cancelled_run(world, random):
    pause = random.choice([0, 0.3])

    def cancel():
        [(run,)] = world.project.sql("SELECT max(id) FROM dds.runs")
        world.tell("the run is cancelled")
        world.dds("runs", "cancel", run)
        time.sleep(pause)

    with interrupted(world, random.choice(list(MOMENTS)), cancel):
        random.choice([full_run, narrowed_run])(world, random, is_disturbed=True)


def cut_run(world, random):
    is_source = isinstance(world.source, Postgres) and random.random() < 0.5
    query = """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()
            AND backend_type = 'client backend'"""

    def cut():
        world.tell(f"the connections to the {'source' if is_source else 'target'} are cut")
        if is_source:
            world.source.execute([(query, None)])
        else:
            world.project.sql(query)

    with interrupted(world, random.choice(list(MOMENTS)), cut):
        random.choice([full_run, narrowed_run])(world, random, is_disturbed=True)


# Steps with their weights.
EDITS = {insert: 2, edit: 4, delete: 2, undo: 2, empty: 0.5, close_tenant: 0.5}
EDITS |= {move: 6, swap: 4, move_and_replace: 2}
EDITS |= {renumber: 2}
MEDDLING = {reconfigure: 3, tamper: 4}
# These need a moment at which no command is under way.
UPKEEP = {restore: 1, compact: 2, toggle_key: 0.5, close_year: 3, reopen: 1.5}
FAULTS = {unbalance: 1.5, drop: 1, retype: 1, mend: 5}
COMMANDS = {full_run: 2, narrowed_run: 6, inventory: 2}
CALM_COMMANDS = {full_run: 4, long_transaction: 2, verify: 2}
CALM_COMMANDS |= {move_into_closed_year: 2, move_out_of_closed_year: 2}
DISTURBED_COMMANDS = {overlap: 6, cancelled_run: 1, cut_run: 1}


def _draw(random, steps, count):
    chosen = random.choices(list(steps), list(steps.values()), k=count)
    return [(step, random.getrandbits(32)) for step in chosen]


def plan(seed, rounds):
    """Each round is a few changes and then a command."""
    random, steps = Random(seed), []
    for _ in range(rounds):
        steps += _draw(random, EDITS | MEDDLING | FAULTS | UPKEEP, random.randint(1, 3))
        steps += _draw(random, COMMANDS | DISTURBED_COMMANDS | CALM_COMMANDS, 1)
    return steps


def play(world, steps):
    for step, seed in steps:
        step(world, Random(seed))
        # An edit in the source touches nothing that is checked, until a command reads it.
        if step not in EDITS:
            world.check()


def settle(world):
    """Put the source right, choose everything, and bring back the tenants that have vanished."""
    mend(world)
    reopen(world)
    with world.editing() as erp:
        for tenant in TENANTS:
            erp.add(Random(0), "accounts", tenant=tenant)
    erp.select = Selection()
    world.configure()
