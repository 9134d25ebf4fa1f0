"""What MySQL and MariaDB tell a login that has SELECT alone, be it on a view or on some columns.

SQLAlchemy's reflection asks for SHOW CREATE TABLE, which such a login is denied.
"""

import re

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources.sql.database import Database, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects.generic_types import named_column

_TYPE = re.compile(r"(\w+)(?:\((\d+)(?:,(\d+))?\))?")


def describe(db: Database, schema: str | None, name: str, has_snapshot: bool) -> Relation:
    """A table or view, with the columns that the login may see."""
    table = db.name_of(Relation(schema, name, ()))
    columns = [_column(*row[:3]) for row in db.rows(f"SHOW FULL COLUMNS FROM {table}")]
    # Unlike information_schema, it never shows a part of a key.
    key = [row[4] for row in db.rows(f"SHOW KEYS FROM {table}") if row[2] == "PRIMARY"]
    is_visible = {column.name for column in columns}.issuperset(key)
    return Relation(schema, name, columns, key if is_visible else (), has_snapshot)


def _column(name: str, written: str | bytes, collation: str | None) -> SourceColumn:
    written = written.decode() if isinstance(written, bytes) else written
    [(kind, *numbers)] = _TYPE.findall(written)[:1]
    size, scale = (int(number) if number else None for number in numbers)
    return named_column("mysql", name, kind, size, scale, collation, " unsigned" in written)


def hides_columns(db: Database, relation: Relation) -> bool:
    """Whether the login is granted only some of the columns."""
    try:
        db.rows(f"SELECT * FROM {db.name_of(relation)} LIMIT 0")
    except BadData:
        return True
    return False


def foreign_keys(db: Database, relation: Relation) -> list[tuple[str, dict[str, str]]]:
    """Each parent in the same schema, with this table's columns mapped to the parent's."""
    schema = db.literal(relation.schema) if relation.schema else "DATABASE()"
    keys: dict[tuple[str, str], dict[str, str]] = {}
    for name, parent, own, other in db.rows(f"""
        SELECT constraint_name, referenced_table_name, column_name, referenced_column_name
        FROM information_schema.key_column_usage
        WHERE table_schema = {schema} AND table_name = {db.literal(relation.name)}
          AND referenced_table_schema = table_schema ORDER BY 1, ordinal_position"""):
        keys.setdefault((name, parent), {})[own] = other
    return [(parent, key) for (_, parent), key in keys.items()]
