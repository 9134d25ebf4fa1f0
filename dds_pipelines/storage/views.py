"""Takes users' views out of the way of a change of type, and puts them back as they were."""

from collections.abc import Collection
from dataclasses import dataclass

from psycopg import sql

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.storage.connections import Connection

# The views on these columns, and those on top of them, each after all that it reads.
_DEPENDENT = """
    WITH RECURSIVE above (view, depth) AS (
        SELECT ev_class, 1
        FROM pg_depend
        JOIN pg_rewrite ON (classid, objid) = ('pg_rewrite'::regclass, pg_rewrite.oid)
        JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE refclassid = 'pg_class'::regclass AND refobjid = to_regclass(%s)
          AND attname = ANY(%s) AND rulename = '_RETURN'
        UNION
        SELECT ev_class, depth + 1
        FROM above JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass, view)
        JOIN pg_rewrite ON (classid, objid) = ('pg_rewrite'::regclass, pg_rewrite.oid)
        WHERE ev_class <> view AND rulename = '_RETURN' AND depth < 100)
    SELECT view FROM above GROUP BY view ORDER BY max(depth), view"""
_DEFINITION = """
    SELECT oid::regclass::text, CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END,
        coalesce(' WITH (' || array_to_string(reloptions, ', ') || ')', ''),
        rtrim(pg_get_viewdef(oid), ';'), relkind = 'm' AND NOT relispopulated,
        relowner::regrole::text, pg_has_role(relowner, 'USAGE')
    FROM pg_class WHERE oid = %s"""
_GRANTEE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
# Default privileges would give the new view rights that the old one may not have had.
_DEFAULT_GRANTEES = f"SELECT DISTINCT {_GRANTEE} FROM pg_default_acl, aclexplode(defaclacl)"
_BELONGINGS = f"""
    WITH view AS (SELECT *, oid::regclass AS name FROM pg_class WHERE oid = %(view)s),
    parts AS (
        SELECT 0 AS number, NULL AS part, coalesce(relacl, acldefault('r', relowner)) AS rights
        FROM view UNION ALL
        SELECT attnum, quote_ident(attname), attacl FROM pg_attribute
        WHERE attrelid = %(view)s AND attnum > 0)
    SELECT concat('GRANT ', privilege_type, ' (' || part || ')', ' ON ', name, ' TO ', {_GRANTEE},
                  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM view, parts, aclexplode(rights)
    UNION ALL
    SELECT concat('COMMENT ON ', CASE number WHEN 0 THEN %(kind)s ELSE 'COLUMN' END, ' ', name,
                  '.' || part, ' IS ', quote_literal(description))
    FROM view, parts JOIN pg_description ON objsubid = number
    WHERE (classoid, objoid) = ('pg_class'::regclass, %(view)s)
    UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = %(view)s
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = %(view)s
    UNION ALL
    SELECT pg_get_ruledef(oid) FROM pg_rewrite
    WHERE ev_class = %(view)s AND rulename <> '_RETURN'"""


@dataclass(frozen=True)
class Views:
    """The statements to run before and after a change, in the same transaction."""

    drop: list[str]
    create: list[str]


def views_on(connection: Connection, schema: str, table: str, columns: Collection[str]) -> Views:
    """How to drop the views that use these columns, and to create them again with their rights."""
    views = Views([], [])
    name = sql.Identifier(schema, table).as_string()
    for (view,) in connection.execute(_DEPENDENT, [name, list(columns)]).fetchall():
        [(name, kind, options, query, is_empty, owner, may)] = connection.execute(
            _DEFINITION, [view]
        )
        if not may:
            raise PermanentError(
                f"A column of {table} must change its type, so the view {name} must be created "
                f"again. Only its owner may do that: GRANT {owner} TO the platform's login."
            )
        views.drop.insert(0, f"DROP {kind} {name}")
        views.create.append(f"CREATE {kind} {name}{options} AS {query}{' WITH NO DATA' * is_empty}")
        views.create.append(f"ALTER {kind} {name} OWNER TO {owner}")
        if defaults := ", ".join(role for (role,) in connection.execute(_DEFAULT_GRANTEES)):
            views.create.append(f"REVOKE ALL ON {name} FROM {defaults}")
        belongings = connection.execute(_BELONGINGS, {"view": view, "kind": kind})
        views.create.extend(statement for (statement,) in belongings)
    return views
