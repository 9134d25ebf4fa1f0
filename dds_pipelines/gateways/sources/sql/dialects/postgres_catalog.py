"""What PostgreSQL's catalogue says of a source's tables."""

from collections.abc import Callable, Sequence
from typing import Any

from dds_pipelines.gateways.sources.sql.database import Kind, Relation, SourceColumn
from dds_pipelines.gateways.staging.names import literal, quote
from dds_pipelines.storage.snapshots import is_rewritten

SCHEMAS = r"""SELECT nspname FROM pg_namespace
    WHERE nspname NOT LIKE 'pg\_%' AND nspname <> 'information_schema' ORDER BY 1"""
# A restored server uses transaction numbers again. If it was put back from a copy of its files,
# nothing but its new start tells.
SHARED_DEFINITIONS = """SELECT date_part('epoch', pg_postmaster_start_time()),
    (SELECT oid FROM pg_database WHERE datname = current_database()),
    (SELECT md5(array_agg((oid, enumlabel) ORDER BY oid)::text) FROM pg_enum),
    (SELECT md5(array_agg((attrelid, attnum, attname, atttypid) ORDER BY attrelid, attnum)::text)
     FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid WHERE relkind = 'c'),
    current_setting('lc_monetary')"""

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("int2", "int4", "int8"), "integer"),
    **dict.fromkeys(("numeric", "money"), "decimal"),
    **dict.fromkeys(("float4", "float8"), "float"),
    **dict.fromkeys(("text", "varchar", "bpchar", "citext"), "text"),
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "instant",
}
_HEIRS = "SELECT inhrelid FROM pg_inherits WHERE inhparent = member"
_UNDER_VIEW = """SELECT refobjid FROM pg_rewrite
    JOIN pg_depend ON (classid, objid) = ('pg_rewrite'::regclass, pg_rewrite.oid)
    WHERE ev_class = member AND refclassid = 'pg_class'::regclass
      AND (SELECT relkind FROM pg_class WHERE oid = member) = 'v'"""


def _family(start: str, step: str) -> str:
    """The relations that reading those of `start` takes in."""
    return f"""WITH RECURSIVE family (member) AS (
        {start} UNION SELECT next FROM family, LATERAL ({step}) AS step (next))"""


def table_names(schema: str) -> str:
    """The query for a schema's tables and views."""
    return f"""SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = {literal(schema)} AND relkind IN ('r', 'p', 'v', 'm', 'f')
          AND NOT relispartition ORDER BY 1"""


def foreign_keys(relation: Relation) -> str:
    """The query for a table's foreign keys."""
    return f"""SELECT parent.relname, json_object_agg(own.attname, other.attname)
        FROM pg_constraint k JOIN pg_class parent ON parent.oid = confrelid,
            unnest(conkey, confkey) AS pair (own_number, other_number),
            pg_attribute own, pg_attribute other
        WHERE contype = 'f' AND conrelid = {relation.number}
          AND parent.relnamespace = k.connamespace AND NOT parent.relispartition
          AND (own.attrelid, own.attnum) = (conrelid, own_number)
          AND (other.attrelid, other.attnum) = (confrelid, other_number)
        GROUP BY k.oid, parent.relname ORDER BY k.oid"""


def identity(relations: Sequence[Relation]) -> str:
    """First: whether the names still lead to the storage that the snapshot knows.

    Partitions are told apart in each row's version, so that a new one changes no old slice.
    """
    oids = ", ".join(str(relation.number) for relation in relations)
    names = ", ".join(f"to_regclass({literal(quote(r.schema or '', r.name))})" for r in relations)
    step = _HEIRS if all(r.has_row_versions for r in relations) else f"{_HEIRS} UNION {_UNDER_VIEW}"
    return f"""{_family(f"SELECT unnest(ARRAY[{oids}]::oid[])", step)}
        SELECT ARRAY[{names}]::oid[] = ARRAY[{oids}]::oid[] AND NOT {is_rewritten("TABLE family")},
            oid, relfilenode,
            (SELECT array_agg((attnum, attname, atttypid, atttypmod, attmissingval::text,
                               pg_get_expr(adbin, adrelid)) ORDER BY attnum)::text
             FROM pg_attribute LEFT JOIN pg_attrdef
                 ON (adrelid, adnum) = (attrelid, attnum) AND attgenerated <> ''
             WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped)
        FROM pg_class WHERE oid IN ({oids}) ORDER BY oid"""


def describe(rows: Callable[[str], Sequence[Any]], schema: str, name: str) -> Relation | None:
    """A table or view as the catalogue describes it, or None if there is none."""
    found = rows(f"""SELECT c.oid,
            ({_family("SELECT c.oid", _HEIRS)} SELECT bool_and(relkind IN ('r', 'p', 'm'))
             FROM pg_class WHERE oid = ANY(ARRAY(TABLE family)))
                AND current_setting('server_version_num')::integer >= 120000
                AND has_table_privilege(c.oid, 'SELECT'),
            ARRAY(SELECT attname::text FROM pg_index JOIN pg_attribute
                      ON attrelid = indrelid AND attnum = ANY(indkey)
                  WHERE indrelid = c.oid AND indisprimary),
            relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
        FROM pg_class c
        WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {literal(schema)})
          AND relname = {literal(name)}::name AND relkind IN ('r', 'p', 'v', 'm', 'f')""")
    for oid, has_row_versions, key, has_heirs in found:
        columns = [_column(*row) for row in rows(_columns(oid))]
        return Relation(
            schema,
            name,
            columns,
            key,
            has_row_versions=has_row_versions,
            number=oid,
            has_heirs=has_heirs,
        )
    return None


def _columns(oid: int) -> str:
    """Follows domains and arrays down to the type of a single value."""
    return f"""WITH RECURSIVE chain AS (
            SELECT attnum, attname, attcollation, atttypid AS type, atttypmod AS modifier,
                false AS is_array, false AS has_domain, 0 AS depth
            FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped
            UNION ALL
            SELECT attnum, attname, attcollation,
                CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
                greatest(modifier, typtypmod), is_array OR typtype <> 'd',
                has_domain OR typtype = 'd', depth + 1
            FROM chain JOIN pg_type ON oid = type
            WHERE typtype = 'd' OR typinput = 'array_in'::regproc)
        SELECT DISTINCT ON (attnum) attname, typname, format_type(type, modifier), is_array,
            has_domain, typtype = 'c',
            oid < 10000 AND typtype IN ('b', 'r', 'm') AND typsend <> 0 AND typreceive <> 0
                AND typname !~ '^(reg|pg_)',
            (SELECT collname FROM pg_collation c WHERE c.oid = attcollation
                AND (typname = 'citext' OR to_jsonb(c) ->> 'collisdeterministic' = 'false'))
        FROM chain JOIN pg_type ON oid = type ORDER BY attnum, depth DESC"""


def _column(
    name: str,
    type_name: str,
    formatted: str,
    is_array: bool,
    has_domain: bool,
    is_composite: bool,
    is_portable: bool,
    loose_collation: str | None,
) -> SourceColumn:
    if is_composite:
        return SourceColumn(name, "text", "other", "json")
    # Enums and the types of extensions exist in the source alone. Money's scale is its locale's.
    staged = "numeric" if type_name == "money" else formatted if is_portable else "text"
    is_known = (is_portable or type_name == "citext") and not is_array
    kind = _KINDS.get(type_name, "other") if is_known else "other"
    reading = "cast" if has_domain or staged != formatted else ""
    collation = (loose_collation or "") if kind == "text" else ""
    return SourceColumn(name, staged + "[]" * is_array, kind, reading, collation=collation)
