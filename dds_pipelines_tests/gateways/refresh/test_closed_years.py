"""No run changes a closed year, and everything else is loaded."""

import pytest

from dds_pipelines_tests.gateways.refresh.test_moves import either, places  # noqa: F401
from dds_pipelines_tests.gateways.refresh.test_refresh import LINES
from dds_pipelines_tests.gateways.refresh.test_rows import MORE, is_mirrored

CLOSED = {2024: ["a"]}
VERSIONS = "id, xmin::text"


@pytest.mark.services
def test_a_change_fails_by_key_and_column_until_the_year_is_reopened(erp):
    erp.sql(MORE)
    erp.run()
    erp.configure(closed_years=CLOSED)
    before = erp.staged(VERSIONS)
    erp.sql("UPDATE postings SET amount = 1000 WHERE id IN (2, 5)")
    for options in ([], ["--force"], ["--accept-loss", "all"]):
        error = erp.run(*options, code=1).err
        assert "postings, key 2, amount 20.50 to 1000.00, in closed year 2024 of tenant a." in error
    assert "reopen erp --year all`" in erp.run("--truncate", "--yes", code=2).err
    assert {row for row, _ in set(erp.staged(VERSIONS)) - set(before)} == {1, 4, 5}
    assert erp.troubles("--cached") == {("a", 2024): "failed"}
    erp.configure()
    assert erp.loaded() == {("a", 2024)} and is_mirrored(erp)


def test_what_leaves_the_values_alone_writes_nothing_and_raises_no_alarm(either):  # noqa: F811
    either.run()
    either.configure(closed_years={2023: "all", 2024: "all"})
    before = either.staged(VERSIONS)
    either.sql("UPDATE postings SET amount = amount + 1")
    either.run(code=1)
    either.sql("UPDATE postings SET amount = amount - 1")
    assert (either.loaded(), either.loaded("--force"), either.troubles()) == (set(), set(), {})
    assert either.staged(VERSIONS) == before
    either.project.sql("UPDATE staging.postings SET note = 'tampered' WHERE id = 2")
    assert either.loaded() == {("a", 2024)} and is_mirrored(either)


def test_exempt_columns_tables_and_new_tables_are_loaded(either):  # noqa: F811
    either.sql("CREATE TABLE open AS TABLE postings; CREATE TABLE later AS TABLE postings")
    tables = {name: {"date_column": "day"} for name in ("postings", "open", "later")}
    either.configure({name: tables[name] for name in ("postings", "open")})
    either.run()
    exempt = {"postings": ["note"], "open": "all"}
    either.configure(tables, closed_years=CLOSED, may_change_when_closed=exempt)
    either.sql("UPDATE postings SET note = 'paid' WHERE id = 2")
    assert either.loaded(table="postings") == {("a", 2024)} and is_mirrored(either)
    either.sql("DELETE FROM open WHERE id = 2; UPDATE postings SET amount = 0 WHERE id = 2")
    either.run(code=1)
    assert (either.staged(table="open"), len(either.staged(table="later"))) == ([1, 3, 4, 5], 5)


@pytest.mark.parametrize("options", [[], ["--year", "2025"]], ids=["whole", "narrowed"])
@pytest.mark.parametrize("key", [None, ["id", "day"]], ids=["primary key", "dated key"])
def test_a_row_that_leaves_a_closed_year_is_not_staged_twice(erp, key, options):
    tables = {"postings": {"date_column": "day", "key": key}}
    erp.configure(tables)
    erp.run()
    erp.configure(tables, closed_years=CLOSED)
    before = places(erp)
    erp.sql("""UPDATE postings SET day = '2025-01-01', amount = 1 WHERE id = 2;
        INSERT INTO postings VALUES (6, 'b', '2025-01-01'), (7, 'a', '2024-05-01')""")
    assert "in closed year 2024" in erp.run(*options, code=1).err
    assert places(erp) == [*before, (6, "b", 2025)]


def test_a_row_that_leaves_for_another_tenant_is_known_by_the_rest_of_its_key(erp):
    tables = {"postings": {"date_column": "day", "key": ["tenant", "id"]}}
    erp.configure(tables)
    erp.run()
    erp.configure(tables, closed_years=CLOSED)
    before = places(erp)
    erp.sql("""UPDATE postings SET tenant = 'b' WHERE id = 2;
        INSERT INTO postings VALUES (6, 'b', '2025-01-01')""")
    erp.run(code=1)
    assert places(erp) == [*before, (6, "b", 2025)]


@pytest.mark.services
@pytest.mark.parametrize("exempt", [{}, {"lines": "all"}, {"postings": "all"}], ids=str)
def test_no_row_is_lost_on_its_way_into_or_out_of_a_closed_year(erp, exempt):
    erp.sql("""INSERT INTO postings VALUES (6, 'a', '2025-01-01'), (7, 'a', '2026-01-01');
        CREATE TABLE lines AS SELECT id FROM postings; ALTER TABLE lines ADD PRIMARY KEY (id)""")
    erp.configure(LINES)
    erp.run()
    erp.configure(LINES, closed_years={2023: ["a"]}, may_change_when_closed=exempt)
    before = places(erp)
    for years in ({2: 2023}, {1: 2024}, {2: 2023, 6: 2024, 3: 2026}, {1: 2024, 6: 2024}):
        for row, _, year in before:
            day = f"{years.get(row, year)}-05-01"
            erp.sql("UPDATE postings SET day = %s WHERE id = %s", [day, row])
        assert "in closed year 2023" in erp.run(code=1).err
        assert places(erp) == places(erp, "lines") == before


def test_the_error_names_a_write_to_staging_or_a_new_setting_and_reopens_one_tenant(erp):
    erp.sql("UPDATE postings SET tenant = 'a b' WHERE tenant = 'a'")
    erp.run()
    erp.configure(closed_years={2024: "all"}, fiscal_year_start="06-01")
    assert "A setting, such as" in erp.run(code=1).err
    erp.configure(closed_years={2024: "all"})
    erp.run()
    erp.project.sql("DELETE FROM staging.postings WHERE id = 2")
    erp.sql("UPDATE postings SET note = note")
    error = erp.run(code=1).err
    assert "Someone has written to this year in staging" in error and "Undo" not in error
    assert "`dds gateway reopen erp --year 2024 --tenant 'a b'`" in error


@pytest.mark.services
@pytest.mark.parametrize("cause", ["an exempt change", "damage"])
def test_no_write_empties_a_vanished_column_in_a_closed_year(erp, cause):
    erp.sql(f"{MORE}; ALTER TABLE postings ADD open integer DEFAULT 1")
    erp.run()
    erp.configure(closed_years=CLOSED, may_change_when_closed={"postings": ["open"]})
    notes = "SELECT id, note FROM staging.postings WHERE (_tenant, _fiscal_year) = ('a', 2024)"
    before = set(erp.project.sql(notes))
    erp.sql("ALTER TABLE postings DROP note")
    erp.run()
    erp.sql("UPDATE postings SET amount = amount WHERE id = 2")
    erp.run()
    if cause == "damage":
        erp.project.sql("UPDATE staging.postings SET day = day WHERE id = 2")
    else:
        erp.sql("UPDATE postings SET open = 0 WHERE id = 2")
    assert 'would empty the column "note"' in erp.run(code=1).err
    assert set(erp.project.sql(notes)) == before
    erp.configure(closed_years=CLOSED, may_change_when_closed={"postings": ["open", "note"]})
    assert erp.loaded() == {("a", 2024)}


@pytest.mark.parametrize(
    ("row", "left", "to", "options"),
    [
        (1, 2023, ("a", 2024), []),
        (1, 2023, ("a", 2024), ["--year", "2024"]),
        (1, 2023, ("b", 2024), ["--tenant", "b"]),
        (2, 2024, ("a", 2023), ["--year", "2024"]),
    ],
    ids=["out", "out, narrowed", "to a tenant", "in"],
)
def test_without_a_key_what_may_have_moved_waits_although_the_counts_even_out(
    erp, row, left, to, options
):
    erp.sql("ALTER TABLE postings DROP CONSTRAINT postings_pkey")
    erp.run()
    erp.configure(closed_years={2023: ["a"]})
    before = places(erp)
    erp.sql(f"""UPDATE postings SET tenant = '{to[0]}', day = '{to[1]}-07-01', amount = 1, note = ''
        WHERE id = {row}; INSERT INTO postings VALUES (6, 'a', '{left}-05-01')""")
    error = erp.run(*options, code=1).err
    assert "year 2024 stay too" in error and "With a unique `key`" in error
    assert places(erp) == before


def test_without_a_key_a_late_posting_holds_back_no_year_that_only_grows(erp):
    erp.sql("ALTER TABLE postings DROP CONSTRAINT postings_pkey")
    erp.run()
    erp.configure(closed_years={2023: ["a"]})
    erp.sql("INSERT INTO postings VALUES (6, 'a', '2023-07-01'), (7, 'a', '2024-07-01')")
    assert erp.loaded(code=1) == {("a", 2024)}
    assert erp.staged() == [1, 2, 3, 4, 5, 7]
