import subprocess

import pytest

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.programs import find_programs, newest_version
from dds_pipelines.storage.views import views_on

VIEWS = """
    CREATE ROLE view_owner; CREATE ROLE "view reader"; CREATE ROLE view_stranger;
    CREATE TABLE postings (id integer, amount numeric(5, 2), note text);
    INSERT INTO postings VALUES (1, 1.5, '100%');
    CREATE SCHEMA "My Reports";
    CREATE VIEW "My Reports".plain WITH (security_barrier) AS
        SELECT id, amount AS "Net Amount" FROM postings WHERE note LIKE '%0%';
    CREATE MATERIALIZED VIEW stored AS
        SELECT id, sum(amount) FROM postings JOIN "My Reports".plain USING (id) GROUP BY id;
    CREATE UNIQUE INDEX stored_id ON stored (id);
    CREATE VIEW top AS SELECT id FROM stored;
    CREATE VIEW unconcerned AS SELECT note FROM postings;
    GRANT SELECT ON postings TO view_owner;
    ALTER VIEW "My Reports".plain OWNER TO view_owner;
    GRANT SELECT ON stored TO "view reader" WITH GRANT OPTION;
    GRANT SELECT ("Net Amount") ON "My Reports".plain TO PUBLIC;
    COMMENT ON MATERIALIZED VIEW stored IS 'The owner''s sums';
    COMMENT ON COLUMN top.id IS 'A key';
    ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO view_stranger"""


def dump(url):
    line = [find_programs(newest_version()) / "pg_dump", "--schema-only", url]
    lines = subprocess.check_output(line, text=True).splitlines()
    return [line for line in lines if not line.startswith("\\")]


def test_views_come_back_as_they_were_after_a_column_is_widened(empty_database):
    with connect(empty_database) as connection:
        connection.execute(VIEWS)
        before = dump(empty_database)
        views = views_on(connection, "public", "postings", ["amount"])
        assert len(views.drop) == 3
        widen = "ALTER TABLE postings ALTER amount TYPE numeric(9, 2)"
        with connection.transaction():
            for statement in (*views.drop, widen, *views.create):
                connection.execute(statement)
        assert dump(empty_database) == [line.replace("(5,2)", "(9,2)") for line in before]
        assert connection.execute("TABLE top").fetchall() == [(1,)]

        connection.execute("SET ROLE view_stranger")
        with pytest.raises(PermanentError, match="GRANT view_owner TO"):
            views_on(connection, "public", "postings", ["amount"])
