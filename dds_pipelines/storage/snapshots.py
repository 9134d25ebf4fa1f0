"""Notices a table that got new storage after a PostgreSQL snapshot began, and so looks empty."""

# Those that the transaction has read. It must not have gone back to a savepoint since.
LOCKED_RELATIONS = """SELECT relation FROM pg_locks
    WHERE pid = pg_backend_pid() AND locktype = 'relation'"""


def is_rewritten(relations: str = LOCKED_RELATIONS) -> str:
    """A condition: one of the tables whose oids this query gives was truncated or replaced.

    `pg_class` answers from the snapshot, and the functions from the present. Indexes may change.
    """
    return f"""EXISTS (
        SELECT FROM ({relations}) AS given (relation) LEFT JOIN pg_class ON pg_class.oid = relation
        WHERE relfilenode IS DISTINCT FROM 0
            AND relfilenode IS DISTINCT FROM pg_relation_filenode(relation)
            AND coalesce(relkind IN ('r', 'm'),
                (pg_identify_object('pg_class'::regclass, relation, 0)).type = 'table'))"""
