"""Reduces the staged rows to one for each key, or refuses the file."""

from psycopg import sql

from dds_pipelines.core.wording import counted
from dds_pipelines.importers.delivery.contents import DeliveredFile, Warn
from dds_pipelines.importers.errors import BadRows
from dds_pipelines.importers.history.fingerprints import NEVER_MATCHES
from dds_pipelines.importers.history.splice import Splice


def resolve_duplicates(splice: Splice, file: DeliveredFile, warn: Warn) -> int:
    """Apply `on_duplicate`, and return how many staged rows were dropped."""
    twins = splice.history.work_table("twins")
    pick = sql.SQL("max" if file.spec.on_duplicate == "last" else "min")
    find = """CREATE TABLE {twins} AS SELECT {key}, {pick}({line}) AS " kept" FROM {staged}
              GROUP BY {key} HAVING count(*) > 1"""
    if not splice.run(find, twins=twins, pick=pick).rowcount:
        return 0
    pairs = """
        SELECT DISTINCT ON (1) {differs}, count(*) OVER (PARTITION BY {differs}),
            t.{key}, least(" kept", s.{line}), greatest(" kept", s.{line})
        FROM {twins} t JOIN {staged} k ON k.{line} = " kept"
        JOIN {staged} s ON s.{key} = t.{key} AND s.{line} <> " kept"
        ORDER BY 1 DESC, s.{line}"""
    for differs, count, key, *lines in splice.run(
        pairs, twins=twins, differs=splice.differs("s", "k")
    ):
        _report(file, differs, count, key, "lines {} and {}".format(*lines), warn)
    keep = 'UPDATE {staged} s SET {hash} = {never} FROM {twins} WHERE s.{line} = " kept"'
    splice.run(keep, twins=twins, never=NEVER_MATCHES)
    drop = 'DELETE FROM {staged} s USING {twins} t WHERE s.{key} = t.{key} AND {line} <> " kept"'
    return splice.run(drop, twins=twins).rowcount


def _report(
    file: DeliveredFile, differs: bool, count: int, key: str, lines: str, warn: Warn
) -> None:
    spec, name = file.spec, file.table.file
    if not differs:
        warn(f"{name}: {counted(count, 'repeated row')} stored once, such as {lines}.")
        return
    fault = f'{name}, {lines}: the key ({", ".join(spec.key)}) "{key}" has different values.'
    if spec.on_duplicate == "fail":
        raise BadRows(
            f"{fault} That concerns {counted(count, 'row')} in all. Have the sender correct "
            "the file, add a column to `key`, or set `on_duplicate` to first or last.",
            spec.table,
        )
    left_out = counted(count, "row")
    warn(f"{fault} The {spec.on_duplicate} one wins, which leaves out {left_out} in all.")
