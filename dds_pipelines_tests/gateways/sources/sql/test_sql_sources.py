"""Sources whose joins, policies, collations or numbers would put rows in the wrong place."""

# ruff: noqa: F811

import pytest

from .test_tenants import BASE, OTHER
from .test_values import maria, use_sqlite  # noqa: F401

HEADS = {"date_column": "day"}
VIA = {"via": {"table": "heads", "key": {"head": "id"}}}


def counts(source, table):
    exists = source.project.sql("SELECT to_regclass(%s)", [f'staging."{table}"'])[0][0]
    return source.staged("count(*)", table)[0] if exists else 0


# Joins


@pytest.mark.parametrize("options", [(), ("--year", "2024")])
def test_a_primary_key_that_an_heir_repeats_does_not_double_lines(source, options):
    source.sql("""CREATE TABLE heads (id integer PRIMARY KEY, day date);
        CREATE TABLE archive () INHERITS (heads); CREATE TABLE lines AS SELECT 1 AS head;
        INSERT INTO heads VALUES (1, '2024-01-01'); INSERT INTO archive VALUES (1, '2023-01-01')""")
    source.configure({"lines": VIA | HEADS}, tenants=None)
    assert "id is not unique in heads" in source.run(*options, code=1).err
    assert counts(source, "lines") == 0


TEXT_KEYS = """CREATE TABLE heads (id varchar(9) PRIMARY KEY, day date);
    INSERT INTO heads VALUES ('1001', '2024-01-01'), ('01001', '2024-01-01');
    CREATE TABLE items (head integer); INSERT INTO items VALUES (1001)"""


def test_two_texts_that_equal_one_integer_do_not_double_lines(source):
    use_sqlite(source, TEXT_KEYS, {"items": VIA | HEADS})
    assert "id is not unique in heads" in source.run(code=1).err
    assert counts(source, "items") == 0


def test_a_repeated_key_that_no_line_refers_to_stops_nothing(source):
    source.sql("""CREATE TABLE heads (id integer, day date); CREATE TABLE lines AS SELECT 1 AS head;
        INSERT INTO heads VALUES (1, '2024-01-01'), (2, NULL), (2, NULL)""")
    source.configure({"lines": VIA | HEADS}, tenants=None)
    assert source.loaded() == {(None, 2024)}


TWO_DATES = """CREATE TABLE heads AS SELECT 1 AS id, date '2024-12-31' AS day;
    CREATE TABLE lines AS SELECT 1 AS head, 7 AS line, date '2025-01-02' AS day;
    CREATE TABLE notes AS SELECT 7 AS line"""


@pytest.mark.parametrize("own", [{}, HEADS])
def test_a_date_that_line_and_header_both_have_needs_a_choice(source, own):
    source.sql(TWO_DATES)
    source.configure({"heads": HEADS, "lines": VIA | own}, tenants=None)
    assert "`year_from: heads`" in source.run(code=1).err
    assert counts(source, "lines") == 0


@pytest.mark.parametrize(("choice", "year"), [("heads", 2024), ("self", 2025)])
def test_the_chosen_date_counts_for_the_lines_and_their_children(source, choice, year):
    source.sql(TWO_DATES)
    notes = {"via": {"table": "lines", "key": "line"}}
    tables = {"heads": HEADS, "lines": VIA | {"year_from": choice}, "notes": notes}
    source.configure(tables, tenants=None)
    source.run()
    assert [source.staged("_fiscal_year", name) for name in ("lines", "notes")] == [[year]] * 2


def test_a_year_that_is_part_of_the_join_needs_no_choice(source):
    source.sql("""CREATE TABLE heads AS SELECT 1 AS id, 2024 AS year;
        CREATE TABLE lines AS TABLE heads""")
    via = {"table": "heads", "key": ["id", "year"]}
    source.configure({"heads": {"year_column": "year"}, "lines": {"via": via}}, tenants=None)
    assert source.loaded(table="lines") == {(None, 2024)}


def test_a_draft_chooses_between_two_dates(source):
    source.sql("""CREATE TABLE heads (id integer PRIMARY KEY, tenant text, day date);
        CREATE TABLE lines (head integer REFERENCES heads, day date);
        INSERT INTO heads VALUES (1, 'a', '2024-12-31');
        INSERT INTO lines VALUES (1, '2025-01-02')""")
    assert source.dds("gateway", "draft", "erp", "--url", source.url).code == 0
    assert source.loaded(table="lines") == {("a", 2024)}


# Navision's apps

NAVISION = {"table_prefix": "$"}
DIMENSIONS = f"""
    CREATE TABLE "A$Dim${BASE}" (id INTEGER, code TEXT, value TEXT, PRIMARY KEY (id, code));
    INSERT INTO "A$Dim${BASE}" VALUES (1, 'AREA', 'north'), (1, 'TEAM', 'red');
    CREATE TABLE "A$Dim${BASE}$ext" (id INTEGER, code TEXT, extra TEXT, PRIMARY KEY (id, code));
    INSERT INTO "A$Dim${BASE}$ext" VALUES (1, 'AREA', 'x');
    CREATE TABLE "A$Dim${OTHER}" (id INTEGER PRIMARY KEY, first TEXT);
    INSERT INTO "A$Dim${OTHER}" VALUES (1, 'one'), (2, 'two'), (3, 'three')"""


def test_a_namesake_with_another_key_is_not_joined_to_the_base_apps_table(source):
    use_sqlite(source, DIMENSIONS, {"*": {}}, tenants=NAVISION)
    assert f"`app: {OTHER}`" in source.run().err
    assert source.staged("value, extra", "Dim") == [("north", "x"), ("red", None)]
    assert "first" not in source.types("Dim")


@pytest.mark.parametrize(("app", "rows"), [(BASE, 2), (OTHER, 3), (OTHER[:8], 3)])
def test_an_entry_names_the_app(source, app, rows):
    use_sqlite(source, DIMENSIONS, {"Dim": {"app": app}}, tenants=NAVISION)
    assert source.run().json["warnings"] == 0
    assert counts(source, "Dim") == rows
    assert ("extra" in source.types("Dim")) == (app == BASE)


@pytest.mark.parametrize(
    ("key", "column"), [("PRIMARY KEY", '"$systemId"'), ("", '"$systemId"'), ("", "{}")]
)
def test_two_tables_of_other_apps_need_a_choice_even_with_equal_keys(source, key, column):
    script = ";".join(
        f"""CREATE TABLE "A$Log${app}" (no INTEGER {key}, {column.format(f"own{no}")} TEXT);
        INSERT INTO "A$Log${app}" VALUES ({no}, 'x')"""
        for no, app in enumerate([OTHER, OTHER.replace("1", "a")])
    )
    use_sqlite(source, script, {"Log": {}}, tenants=NAVISION)
    assert "`app" in source.run(code=1).err
    use_sqlite(source, "", {"Log": {"app": OTHER}}, tenants=NAVISION)
    source.run()
    assert source.staged("no", "Log") == [0]


def test_lines_reach_the_header_of_the_app_that_its_entry_names(source):
    script = f"""CREATE TABLE "A$heads${BASE}" (no INTEGER PRIMARY KEY);
        CREATE TABLE "A$heads${OTHER}" (id INTEGER PRIMARY KEY, day DATE);
        INSERT INTO "A$heads${OTHER}" VALUES (1, '2024-01-01');
        CREATE TABLE "A$lines${OTHER}" AS SELECT 1 AS head"""
    use_sqlite(source, script, {"heads": HEADS | {"app": OTHER}, "lines": VIA}, tenants=NAVISION)
    assert source.loaded(table="lines") == {("A", 2024)}


# Years


@pytest.mark.parametrize("dialect", ["postgresql", "sqlite"])
@pytest.mark.parametrize(
    ("field", "good", "bad", "year", "options"),
    [
        ("period_column", "202401", "2401", 2401, ()),
        ("period_column", "202401", "2401", 2401, ("--year", "2024")),
        ("year_column", "'2024'", "'1704067200'", 1704, ()),
        ("date_column", "20240101", "1704110400", 1704, ()),
        ("date_column", "'2024-01-01'", "'1704067200'", 1704, ("--year", "2024")),
    ],
)
def test_an_implausible_year_from_a_number_fails_its_tenant(
    source, dialect, field, good, bad, year, options
):
    script = f"CREATE TABLE t AS SELECT 'a' AS tenant, {good} AS p UNION ALL SELECT 'b', {bad}"
    if dialect == "sqlite":
        use_sqlite(source, script, {"t": {field: "p"}}, tenants={"column": "tenant"})
    else:
        source.sql(script)
        source.configure({"t": {field: "p"}})
    assert f"the year {year}" in source.run(*options, code=1).err
    assert source.staged("_tenant, _fiscal_year", "t") == [("a", 2024)]


def test_an_implausible_year_of_a_shared_table_is_refused_for_any_chosen_tenant(erp):
    erp.sql("CREATE TABLE rates AS SELECT 2401 AS p")
    erp.configure({"postings": {}, "rates": {"shared": True, "period_column": "p"}})
    assert "the year 2401" in erp.run("--tenant", "a", code=1).err


def test_unusual_years_can_be_declared(source):
    source.sql("CREATE TABLE t AS SELECT 1850 AS p")
    source.configure({"t": {"year_column": "p", "plausible_years": [1800, 2099]}}, tenants=None)
    assert source.loaded() == {(None, 1850)}


@pytest.mark.parametrize("day", ["date '0007-01-05'", "'0007-01-05'", "'05.01.1700'"])
def test_a_real_date_loads_whatever_its_year(source, day):
    source.sql(f"CREATE TABLE postings AS SELECT {day} AS day")
    source.configure(tenants=None)
    assert source.loaded() == {(None, 1700 if "1700" in day else 7)}


# Row security


@pytest.fixture
def guarded(erp):
    """The gateway's login sees tenant a only, once the policy is switched on."""
    role = erp.sql("SELECT current_database()")[0][0]
    erp.sql(f"""CREATE ROLE {role}; CREATE TABLE lines AS SELECT id FROM postings;
        CREATE POLICY only_a ON postings USING (tenant = 'a');
        CREATE VIEW seen WITH (security_invoker) AS TABLE postings;
        GRANT SELECT ON postings, lines, seen TO {role}""")
    url = f"{erp.url}{'&' if '?' in erp.url else '?'}options=-crole%3D{role}"
    yield lambda tables: erp.configure(tables, source={"kind": "sql", "url": url})
    erp.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize(
    ("name", "entry"),
    [("postings", {}), ("seen", {}), ("lines", {"via": {"table": "postings", "key": "id"}})],
)
def test_row_security_stops_a_table_and_keeps_its_rows(erp, guarded, name, entry):
    guarded({name: entry})
    erp.run()
    erp.sql("ALTER TABLE postings ENABLE ROW LEVEL SECURITY")
    assert "`row_security: true`" in erp.run(code=1).err
    assert erp.staged("id, _tenant", name) == list(enumerate("aaabb", 1))


def test_declared_row_security_holds_for_the_table_and_as_a_parent(erp, guarded):
    erp.sql("ALTER TABLE postings ENABLE ROW LEVEL SECURITY")
    lines = {"via": {"table": "postings", "key": "id"}}
    guarded({"postings": {"row_security": True}, "lines": lines})
    erp.run()
    assert erp.staged() == [1, 2, 3]


def test_row_security_that_the_login_bypasses_stops_nothing(erp):
    erp.sql("ALTER TABLE postings ENABLE ROW LEVEL SECURITY")
    erp.run()
    assert erp.staged() == [1, 2, 3, 4, 5]


# Collations

SPELLINGS = """CREATE TABLE postings (id integer PRIMARY KEY, tenant {type}, day date);
    INSERT INTO postings VALUES
        (1, '{0}', '2024-01-01'), (2, '{1}', '2024-01-01'), (3, 'other', '2024-01-01')"""


def run_script(execute, script):
    for statement in script.split(";"):
        execute(statement)


def with_tenants(source, tables=None, **settings):
    """The gateway as it is, with other settings for tenants."""
    document = source.project.project_folder.document(
        source.project.root / "config/gateways/erp.yaml"
    )
    source.configure(tables, source=document["source"], tenants={"column": "tenant"} | settings)


def assert_spellings_need_a_choice(source, first, second):
    for options in (("--tenant", first), ()):
        message = source.run(*options, code=1).err
        assert f'"{first}"' in message
        assert f'"{second}"' in message
    assert source.staged() == [3]
    with_tenants(source, canonical_keys=[first])
    source.run("--tenant", first)
    assert source.staged("id, _tenant, tenant")[:2] == [(1, first, first), (2, first, second)]
    assert (first, 2024) not in source.loaded()


@pytest.mark.services
@pytest.mark.parametrize(
    ("collation", "first", "second"),
    [
        ("utf8mb4_general_ci", "ACME", "acme"),
        ("utf8mb4_general_ci", "Müller", "Muller"),
        ("latin1_german2_ci", "Müller", "Mueller"),
        ("utf8mb4_general_nopad_ci", "ACME", "acme"),
    ],
)
def test_mariadb_tenants_that_are_equal_to_the_server_need_a_choice(
    source,
    maria,
    collation,
    first,
    second,
):
    run_script(maria, SPELLINGS.format(first, second, type=f"varchar(9) COLLATE {collation}"))
    assert_spellings_need_a_choice(source, first, second)


def test_sqlite_tenants_that_are_equal_to_the_database_need_a_choice(source):
    script = SPELLINGS.format("ACME", "acme", type="text COLLATE NOCASE")
    use_sqlite(source, script, tenants={"column": "tenant"})
    assert_spellings_need_a_choice(source, "ACME", "acme")


def test_citext_tenants_that_are_equal_to_the_server_need_a_choice(source):
    source.sql("CREATE EXTENSION citext;" + SPELLINGS.format("ACME", "acme", type="citext"))
    source.configure()
    assert_spellings_need_a_choice(source, "ACME", "acme")


def test_a_canonical_key_takes_over_the_rows_of_a_staged_spelling(source):
    script = SPELLINGS.format("ACME", "acme", type="text COLLATE NOCASE")
    use_sqlite(source, script, tenants={"column": "tenant", "exact_keys": True})
    source.run()
    with_tenants(source, canonical_keys=["ACME"])
    source.run()
    assert source.staged("id, _tenant") == [(1, "ACME"), (2, "ACME"), (3, "other")]


@pytest.mark.services
def test_spellings_are_found_among_a_thousand_tenants(source):
    script = """CREATE TABLE postings (tenant TEXT COLLATE NOCASE);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
        INSERT INTO postings SELECT 't' || i FROM n UNION ALL SELECT 'T999'"""
    use_sqlite(source, script, {"postings": {}}, tenants={"column": "tenant"})
    assert '"T999" and "t999"' in source.run(code=1).err
    assert counts(source, "postings") == 999


def test_sqlite_tenants_that_the_database_tells_apart_stay_apart(source):
    use_sqlite(source, SPELLINGS.format("ACME", "acme", type="text"), tenants={"column": "tenant"})
    assert source.loaded() == {("ACME", 2024), ("acme", 2024), ("other", 2024)}


@pytest.mark.services
@pytest.mark.parametrize("collation", ["utf8mb4_general_ci", "utf8mb4_nopad_bin"])
def test_mariadb_trailing_spaces_never_split_a_tenant(source, maria, collation):
    run_script(maria, SPELLINGS.format("a", "a ", type=f"varchar(9) COLLATE {collation}"))
    source.run("--tenant", "a")
    assert source.staged("id, _tenant") == [(1, "a"), (2, "a")]


@pytest.mark.services
def test_mariadb_spellings_meet_across_tables_runs_and_charsets(source, maria):
    run_script(
        maria,
        """CREATE TABLE postings (tenant varchar(9) CHARSET utf8mb4, day date);
        INSERT INTO postings VALUES ('ACME', '2024-01-01'), ('Łódź', '2024-01-01');
        CREATE TABLE notes (tenant varchar(9) CHARSET latin1); INSERT INTO notes VALUES ('b')""",
    )
    with_tenants(source, {"postings": HEADS, "notes": {}})
    source.run()
    source.run("--tenant", "Łódź", "--force")
    maria("INSERT INTO notes VALUES ('acme')")
    assert '"acme"' in source.run(code=1).err
    run_script(maria, "DELETE FROM notes; INSERT INTO postings VALUES ('acme', '2025-01-01')")
    assert '"acme"' in source.run("--year", "2025", code=1).err
    assert set(source.staged("_tenant")) == {"ACME", "Łódź"}


@pytest.mark.services
def test_mariadb_exact_keys_keep_tenants_apart_in_joins_too(source, maria):
    run_script(
        maria,
        """CREATE TABLE heads (tenant varchar(9), id integer, day date);
        INSERT INTO heads VALUES ('ACME', 1, '2023-01-01'), ('acme', 1, '2024-01-01');
        CREATE TABLE items AS SELECT tenant, id FROM heads""",
    )
    items = {"via": {"table": "heads", "key": ["tenant", "id"]}}
    with_tenants(source, {"heads": HEADS, "items": items}, exact_keys=True)
    source.run("--tenant", "acme")
    assert source.staged("_tenant, _fiscal_year", "items") == [("acme", 2024)]
    assert source.loaded(table="items") == {("ACME", 2023)}


@pytest.mark.services
@pytest.mark.parametrize(
    ("parent", "keys", "child"),
    [
        ("varchar(9)", ("1001", "01001"), "1001"),
        ("varchar(9) CHARSET latin1 COLLATE latin1_bin", ("a", "A"), "_utf8mb4'a'"),
        ("varchar(9) CHARSET latin1", ("u", "ü"), "_utf8mb4'u'"),
        ("varchar(9) CHARSET latin1 COLLATE latin1_nopad_bin", ("a", "a "), "_utf8mb4'a'"),
    ],
)
def test_mariadb_keys_that_the_join_finds_equal_do_not_double_lines(
    source,
    maria,
    parent,
    keys,
    child,
):
    run_script(
        maria,
        f"""CREATE TABLE heads (id {parent} PRIMARY KEY, tenant integer, day date);
        INSERT INTO heads VALUES ('{keys[0]}', 1, '2024-01-01'), ('{keys[1]}', 1, '2024-01-01');
        CREATE TABLE items AS SELECT {child} AS head""",
    )
    with_tenants(source, {"items": VIA | HEADS})
    assert "id is not unique in heads" in source.run(code=1).err
    assert counts(source, "items") == 0


# SQLite's times


@pytest.mark.parametrize(
    ("kind", "written", "staged"),
    [
        ("TIME", "10:00:00.9999999", "10:00:00.999999"),
        ("TIME", "10:00", "10:00:00"),
        ("TIME", "10:00:00 CET", "10:00:00 CET"),
        ("TIME", "10:00:00+01:00", "10:00:00+01:00"),
        ("DATETIME", "2024-01-01 10:00:00 CET", "2024-01-01 10:00:00 CET"),
        ("DATETIME", "2024-01-01 10:00 Europe/Zurich", "2024-01-01 10:00 Europe/Zurich"),
        ("DATETIME", "2024-01-01 10:00:00.9999999", "2024-01-01 10:00:00.999999"),
    ],
)
def test_a_sqlite_time_is_neither_rounded_nor_robbed_of_its_zone(source, kind, written, staged):
    use_sqlite(source, f"CREATE TABLE t (v {kind}); INSERT INTO t VALUES ('{written}')", {"t": {}})
    source.run()
    assert source.staged("v::text", "t") == [staged]


def test_a_staged_sqlite_time_becomes_text_when_a_zone_turns_up(source):
    use_sqlite(source, "CREATE TABLE t (v TIME); INSERT INTO t VALUES ('09:00:00')", {"t": {}})
    source.run()
    use_sqlite(source, "INSERT INTO t VALUES ('10:00:00 CET')", {"t": {}})
    source.run()
    assert source.staged("v", "t") == ["09:00:00", "10:00:00 CET"]
