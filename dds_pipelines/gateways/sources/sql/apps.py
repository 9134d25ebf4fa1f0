"""Sorts Navision's tables of one name into a base table, its companions and mere namesakes.

An app that extends a table keeps its fields in a companion, whose name differs only in the app's
GUID. So does the name of an unrelated table that another app declares.
"""

from collections.abc import Sequence

from dds_pipelines.gateways.sources.model import TableUnfit
from dds_pipelines.gateways.sources.sql.database import Relation
from dds_pipelines.gateways.sources.sql.prefixes import app_of
from dds_pipelines.storage.names import LONGEST_NAME_BYTES

BASE_APP = "437dbf0e-84ff-417a-965d-ed2bb9650972"
# Every table has this column, and no companion.
_SYSTEM_ID = "$systemId"


def precedence(relation: Relation) -> tuple[bool, bool, bool, int]:
    """A sort key that puts the likeliest base table first."""
    names = _columns(relation)
    return is_ext(relation), not _is_base(relation), _SYSTEM_ID not in names, -len(names)


def with_companions(relations: Sequence[Relation], app: str | None) -> list[Relation]:
    """The app's table, then its companions. `relations` are in the order of `precedence`."""
    base = next((r for r in relations if app is None or _is_of(r, app.lower())), None)
    if base is None:
        return []
    own = [base, *(r for r in relations if r is not base and _extends(r, base, app))]
    if app is None and not _is_base(base) and (others := other_apps(relations, own)):
        raise TableUnfit(
            f"{base.name} has a namesake that is no companion of it. Choose one with "
            f"{' or '.join(f'`app: {guid}`' for guid in (guid_of(base), *others))}."
        )
    return own


def other_apps(relations: Sequence[Relation], own: Sequence[Relation]) -> list[str]:
    """The GUIDs of the apps whose tables `own` leaves out."""
    return sorted({guid_of(relation) for relation in relations if relation not in own})


def shared_columns(base: Relation, companion: Relation) -> list[str]:
    """The columns that a table and its companion table both have."""
    own = _columns(base) - {"timestamp"}
    return [column.name for column in companion.columns if column.name in own]


def guid_of(relation: Relation) -> str:
    """The GUID in the table's name, or what PostgreSQL has left of it."""
    return app_of(relation.name).lower()[1:].partition("$")[0]


def is_ext(relation: Relation) -> bool:
    """Whether it is the `$ext` table, in which newer versions keep the fields of all extensions."""
    return app_of(relation.name).count("$") > 1


def _extends(other: Relation, base: Relation, app: str | None) -> bool:
    key, shared = set(base.primary_key), set(shared_columns(base, other))
    if is_ext(other):
        return guid_of(other).startswith(guid_of(base))
    if _is_base(other) or set(other.primary_key) != key:
        return False
    if key:
        return shared == key
    # In a copy without keys, the shared columns stand in for one, and the join is checked.
    has_own_fields = bool(_columns(other) - _columns(base))
    return app is None and bool(shared) and has_own_fields and _SYSTEM_ID not in shared


def _is_base(relation: Relation) -> bool:
    return BASE_APP.startswith(guid_of(relation))


def _is_of(relation: Relation, app: str) -> bool:
    if guid := guid_of(relation):
        return guid.startswith(app) or app.startswith(guid)
    return len(relation.name.encode()) == LONGEST_NAME_BYTES


def _columns(relation: Relation) -> set[str]:
    return {column.name for column in relation.columns}
