"""A source whose columns change, and the options that shape a staging table."""

import pytest

from dds_pipelines.storage.connections import connect


def test_new_vanished_and_wider_columns_are_followed_and_views_and_grants_survive(erp):
    erp.run()
    erp.project.sql("""CREATE VIEW report AS SELECT day FROM staging.postings;
        GRANT SELECT ON staging.postings TO PUBLIC""")
    erp.sql("""ALTER TABLE postings ADD extra integer DEFAULT 7, DROP note,
        ALTER id TYPE bigint, ALTER amount TYPE numeric(12,4)""")
    assert 'The column "note" of postings has vanished' in erp.run("--tenant", "a").err
    assert erp.staged("id, note, extra")[2:4] == [(3, None, 7), (4, "four", None)]
    assert (erp.types()["id"], erp.types()["amount"]) == ("bigint", "numeric(14,4)")
    assert erp.run().json["warnings"] == 0
    allowed = "has_table_privilege('public', 'staging.postings', 'SELECT')"
    assert erp.project.sql(f"SELECT count(*), {allowed} FROM report") == [(5, True)]


def test_another_change_stops_that_table_with_a_remedy_that_works(erp):
    erp.sql("CREATE TABLE accounts AS SELECT 1 AS id")
    erp.configure({"postings": {"date_column": "day"}, "accounts": {"shared": True}})
    erp.run()
    erp.sql("ALTER TABLE postings ALTER id TYPE text; INSERT INTO accounts VALUES (2)")
    result = erp.run(code=1)
    assert {(s["table"], s["outcome"]) for s in result.json["slices"]} == {
        ("postings", "failed"),
        ("accounts", "loaded"),
    }
    assert erp.staged() == [1, 2, 3, 4, 5]
    erp.project.sql(result.err.split("run in the target: ")[1].split(";")[0])
    erp.run()
    assert erp.staged() == list("12345")


def test_a_view_survives_the_widening_of_its_column(erp):
    erp.run()
    erp.project.sql("CREATE VIEW by_number AS SELECT id FROM staging.postings")
    erp.sql("ALTER TABLE postings ALTER id TYPE bigint; UPDATE postings SET id = id + 2 ^ 40")
    erp.run()
    assert erp.project.sql("SELECT min(id) FROM by_number") == [(2**40 + 1,)]


@pytest.mark.services
def test_the_remedy_for_two_gateways_that_disagree_on_a_type_breaks_neither(erp):
    erp.run()
    erp.sql("""CREATE SCHEMA other; CREATE TABLE other.postings AS
        SELECT 'X' || id AS id, tenant, day, amount::text FROM postings""")

    def run_other(code, name="postings", **columns):
        entry = {"schema": "other", "table": "postings", "date_column": "day", "columns": columns}
        erp.configure({name: entry}, name="other", source_id=2)
        return erp.run(name="other", code=code).err

    message = run_other(1)
    assert "filled by erp" in message and "`columns: {id: text}`" in message
    assert "RENAME" not in message + run_other(1, id="text")
    assert "may need it as numeric(12,2)" in run_other(1, id="text", amount="text")
    run_other(0, id="text", amount="decimal")
    run_other(0, "other_postings")
    erp.sql("UPDATE postings SET id = 6 WHERE id = 5")
    assert erp.loaded() == {("b", 2024)} and erp.dds("gateway", "verify", "erp").code == 0
    assert erp.staged() == [*"12346", "X1", "X2", "X3", "X4", "X5"]


@pytest.mark.services
def test_a_long_reader_delays_a_change_of_columns_but_never_a_load(erp):
    erp.configure(target={"lock_timeout_seconds": 1})
    erp.run()
    with connect(erp.project.url) as reader, reader.transaction():
        reader.execute("TABLE staging.postings")
        erp.run("--force")
        erp.sql("ALTER TABLE postings ADD extra integer")
        blocker = f"in use for 1 s by session {reader.info.backend_pid}"
        assert blocker in erp.run(code=1).err
    erp.run()


@pytest.mark.services
def test_a_truncate_gives_up_on_a_long_reader_and_names_it(erp):
    erp.configure(target={"lock_timeout_seconds": 1})
    erp.run()
    with connect(erp.project.url) as reader, reader.transaction():
        reader.execute("TABLE staging.postings")
        result = erp.run("--truncate", "--yes", code=1)
        assert f"in use for 1 s by session {reader.info.backend_pid}" in result.err
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_a_stopped_table_holds_back_only_the_tables_that_are_joined_to_it(erp):
    erp.sql("""CREATE TABLE lines AS SELECT id, 1 AS share FROM postings;
        CREATE TABLE notes AS SELECT id, tenant, day FROM postings""")
    lines = {"via": {"table": "postings", "key": "id"}}
    erp.configure(
        {"postings": {"date_column": "day"}, "lines": lines, "notes": {"date_column": "day"}}
    )
    erp.run()
    erp.sql("""ALTER TABLE lines ALTER share TYPE text; INSERT INTO lines VALUES (6, 'x');
        INSERT INTO postings VALUES (6, 'a', '2024-01-01');
        INSERT INTO notes VALUES (6, 'a', '2024-01-01')""")
    assert "postings waits for lines" in erp.run(code=1).err
    assert erp.staged() == erp.staged(table="lines") == [1, 2, 3, 4, 5]
    assert erp.staged(table="notes") == [1, 2, 3, 4, 5, 6]
    assert set(erp.checks().values()) == {"failed"}


def test_a_table_that_is_split_anew_needs_a_truncate(erp):
    erp.run()
    erp.configure({"postings": {}})
    assert "--truncate" in erp.run(code=1).err
    assert erp.loaded("--truncate", "--yes") == {("a", None), ("b", None)}
    assert (erp.staged(), erp.loaded()) == ([1, 2, 3, 4, 5], set())


def test_a_table_of_the_users_is_never_taken_for_a_staging_table(erp):
    erp.configure(target={"url": erp.url, "schema": "public"})
    assert "no staging table" in erp.run(code=1).err
    assert erp.sql("SELECT count(*) FROM postings") == [(5,)]


def test_join_keys_tell_sources_and_tenants_apart_and_follow_the_config(erp):
    erp.sql("UPDATE postings SET note = 'x|y'")
    erp.configure({"postings": {"join_keys": {"ref": ["_tenant", "id"]}}})
    erp.run()
    erp.sql("ALTER TABLE postings ALTER id TYPE bigint")
    erp.run()
    assert erp.staged("ref")[0] == "1|a|1"
    erp.configure({"postings": {"join_keys": {"ref": "note"}}})
    erp.run()
    assert erp.staged("ref")[0] == r"1|x\|y"


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        ("none", []),
        ("slice", ['("DatenquellenID", _tenant, _fiscal_year)']),
        ("rowkey", ['("RowKey")']),
    ],
)
def test_the_index_is_the_chosen_one(erp, index, columns):
    erp.configure(target={"index": index})
    erp.run()
    erp.run("--force")
    found = erp.project.sql("SELECT indexdef FROM pg_indexes WHERE tablename = 'postings'")
    assert [definition.split("btree ")[1] for (definition,) in found] == columns
    assert erp.staged() == [1, 2, 3, 4, 5]
