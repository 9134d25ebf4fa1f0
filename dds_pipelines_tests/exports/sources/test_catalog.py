import pytest

from dds_pipelines.exports.config.spec import Search
from dds_pipelines.exports.sources.catalog import Series, level_of, search
from dds_pipelines_tests.exports.conftest import DAY

QUERY = """SELECT id AS series, station AS point, 'load' AS variety, 'kW' AS unit,
    CASE id WHEN 1 THEN 'North' ELSE 'South' END AS region, interval '15 min' AS interval,
    CASE id WHEN 2 THEN %s END AS confidentiality FROM series"""


@pytest.fixture
def classify(setup):
    setup.postgres((1, "2024-05-01 12:00Z", 1))

    def classify(level="NULL"):
        catalog = {"query": QUERY % level, "point_fields": ["region"], "variety_fields": ["unit"]}
        setup.sql_source("${DDS_DATABASE_URL}", catalog=catalog)

    classify()
    return classify


@pytest.mark.parametrize(
    ("arguments", "points"),
    [
        ([], "AB"),
        (["south", "KW"], "B"),
        (["--where", "region=N*h"], "A"),
        (["--point", "B", "--variety", "*oa*"], "B"),
        (["--where", "colour=*"], ""),
    ],
)
def test_search(classify, dds, arguments, points):
    found = dds("export", "catalog", *arguments, "--json").json["series"]
    assert "".join(series["point"] for series in found) == points


def test_a_block_is_evaluated_at_each_run(classify, setup, project):
    setup.job(allow_empty=True)
    setup.block(where={"region": "South"}, points=["B", "C"])
    manifest = setup.export().manifest
    assert [series["point"] for series in manifest["series"]] == ["B"]
    assert 'goes by "C"' in manifest["warnings"][0]
    project.sql("INSERT INTO series VALUES (3, 'C')")
    assert [series["expected"] for series in setup.export().manifest["series"]] == [96, 96]


def test_a_block_that_matches_nothing_is_an_error(classify, setup, dds):
    setup.block(varieties=["lode"])
    assert "matches no series" in setup.failure()
    assert "config/blocks/all.yaml" in dds("check").out


@pytest.mark.parametrize(
    ("level", "limit", "complaint"),
    [
        ("NULL", "public", "takes data up to public"),
        ("'Confidential'", "internal", "takes data up to internal"),
        ("'strictly confidential'", "confidential", "goes to no target"),
    ],
)
def test_data_above_the_targets_level_is_refused_at_once(
    classify, setup, dds, level, limit, complaint
):
    classify(level)
    setup.target(max_confidentiality=limit)
    setup.job(retry={"max_attempts": 3})
    check, (run,) = dds("check"), setup.run().json["runs"]
    assert check.code != 0 and complaint in check.out
    assert (run["state"], run["attempt"], setup.spooled()) == ("failed", 1, [])
    assert complaint in run["error"]
    assert complaint in dds("export", "preview", "meters", *DAY).err


def test_an_unknown_level_is_not_taken_for_the_default(classify, setup):
    classify("'secret'")
    assert '"secret" is no confidentiality level' in setup.failure()


def test_the_authors_clearance_is_checked_at_each_run(classify, setup, project):
    setup.job(author="analyst@example.org")
    project.sql(
        "INSERT INTO dds.accounts (email, clearance) VALUES ('analyst@example.org', 'internal')"
    )
    assert setup.run().json["runs"][0]["confidentiality"] == "internal"
    project.sql("UPDATE dds.accounts SET clearance = 'public'")
    assert "author may export data up to public" in setup.failure()


def test_check_lists_every_problem_with_its_file(classify, setup, project, dds):
    assert dds("check").code == 0
    setup.job(period="dayly", notify=[f"{name}@example.org" for name in "abcd"], start="2024")
    setup.target(max_confidentiality="strictly_confidential", csv={"timestamp_format": "%Q"})
    project.write("config/templates/all.yaml", {"blocks": ["al"]})
    project.sql("ALTER TABLE readings RENAME ts TO moment")
    report = dds("check").out
    for expected in (
        'meters.yaml: period: "dayly" is unknown. Did you mean "daily"?',
        "meters.yaml: notify: These are over 3",
        "meters.yaml: start:",
        "out.yaml: max_confidentiality: Strictly confidential data goes to no target",
        "out.yaml: csv.timestamp_format:",
        'templates/all.yaml: blocks: There is no block "al"',
        'plant.yaml: The source "plant" cannot be read: column "ts" does not exist',
    ):
        assert expected in report


def test_hourly_windows_are_refused_where_clocks_change_by_half_an_hour(classify, setup):
    setup.job(period="hourly", timezone="Australia/Lord_Howe")
    assert "half an hour" in setup.run().err


def test_series_that_a_file_could_not_tell_apart_are_refused(classify, setup):
    setup.block(labels={"A/load": "Load", "B/load": "Load"})
    setup.target(csv={"layout": "wide"})
    assert 'appear as "Load"' in setup.failure()


def test_a_misspelt_value_beside_a_right_one_is_named(classify, setup):
    setup.block(where={"region": ["North", "Suoth"]})
    assert 'where.region: none of the block\'s series goes by "Suoth"' in str(
        setup.export().manifest["warnings"][0]
    )


@pytest.mark.parametrize("text", ["intake", "active", "int*pump"])
def test_words_are_found_in_the_metadata_of_both_point_and_variety(text):
    names = {"name": "Intake pump"}, {"name": "Active energy"}
    series = Series("plant", "p1", "e", "1", level_of(), None, *names)
    assert search([series], Search(text=text)) == [series]


def test_a_warning_does_not_name_a_more_confidential_series(classify, setup):
    classify("'confidential'")
    setup.block(points=["A"], labels={"B/load": "Vault", "C/load": "Typo"})
    warning = setup.export().manifest["warnings"][0]
    assert "B/load" not in warning and '"C/load"' in warning
