from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports.run import export_in_foreground
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.exports.conftest import DAY, at


@pytest.fixture(params=["the platform's database", "another database"])
def staged(request, setup, project, server):
    url = project.url if "platform" in request.param else server.new_database()
    setup.target(kind="database", schema="Staging", url=url)
    setup.postgres((1, "2024-05-01 10:00Z", "9.1"), (2, "2024-05-01 11:00Z", None))

    def query(text='SELECT point, value::text FROM "Staging".export_values ORDER BY "timestamp"'):
        with connect(url) as connection:
            cursor = connection.execute(text)
            return cursor.description and cursor.fetchall()

    return query


def test_a_repeat_inserts_and_updates_and_only_replace_deletes(setup, project, staged):
    setup.block(labels={"A/load": "Main"})
    assert setup.run().json["runs"][0]["file"] is None
    assert staged() == [("A", "9.1"), ("B", None)]
    labels = staged('SELECT job, source, point, label FROM "Staging".export_varieties ORDER BY 3')
    assert labels == [("meters", "plant", "A", "Main"), ("meters", "plant", "B", None)]
    project.sql("UPDATE readings SET value = 9.10 WHERE series_id = 1")
    setup.insert((1, "2024-05-01 12:00Z", 1), (1, "2024-05-01 12:00Z", 2))
    assert setup.run().json["runs"][0]["written"] == 2
    assert staged() == [("A", "9.10"), ("B", None), ("A", "2")]
    project.sql("DELETE FROM readings")
    assert setup.backfill("2024-05-01", "2024-05-03").code == 0
    assert len(staged()) == 3
    assert setup.run("--from", "2024-05-01T13:00", *DAY[2:], "--replace").code == 0
    assert staged() == [("A", "9.10")]


@pytest.mark.services
@pytest.mark.parametrize("partitioned", [False, True])
def test_each_value_is_that_of_the_latest_export_that_had_one(setup, project, staged, partitioned):
    if partitioned:
        staged("""CREATE SCHEMA "Staging";
            CREATE TABLE "Staging".export_values (
                note text DEFAULT '', value numeric, "timestamp" timestamptz, variety text,
                point text, source text, job text,
                PRIMARY KEY (job, source, point, variety, "timestamp")) PARTITION BY LIST (point);
            CREATE TABLE a PARTITION OF "Staging".export_values FOR VALUES IN ('A');
            CREATE TABLE b PARTITION OF "Staging".export_values DEFAULT""")
    random, expected = Random(7), {}
    for _ in range(7):
        start, end = sorted(random.sample(range(7), 2))
        source = {
            (point, hour): random.choice(["1", "1.0", "2", None])
            for point in "AB"
            for hour in random.sample(range(6), 4)
        }
        project.sql("TRUNCATE readings")
        setup.insert(
            *(("AB".index(p) + 1, f"2024-05-01 0{h}:00Z", v) for (p, h), v in source.items())
        )
        result = setup.run("--from", f"2024-05-01T0{start}:00Z", "--to", f"2024-05-01T0{end}:00Z")
        news = {(k, v) for k, v in source.items() if start <= k[1] < end} - expected.items()
        news = {(key, value) for key, value in news if value or key not in expected}
        assert result.json["runs"][0]["written"] == len(news)
        expected |= dict(news)
        rows = staged("""SELECT point, date_part('hour', "timestamp" AT TIME ZONE 'UTC'),
            value::text FROM "Staging".export_values""")
        assert {(point, hour): value for point, hour, value in rows} == expected


def test_a_failure_half_way_leaves_the_earlier_rows_whole(setup, project, staged):
    setup.run()
    staged('ALTER TABLE "Staging".export_values ADD CHECK (value < 100)')
    project.sql("UPDATE readings SET value = series_id * 60")
    assert "violates check constraint" in setup.failure(*DAY, "--replace")
    assert staged() == [("A", "9.1"), ("B", None)]


def test_overlapping_runs_at_once_write_each_value_once(setup, project, staged):
    project.sql("""TRUNCATE readings; INSERT INTO readings
        SELECT 1, timestamptz '2024-05-01 00:00+02' + n * interval '1 min', n
        FROM generate_series(0, 1439) n""")

    def export(end):
        window = Window(at("2024-05-01"), at(end))
        return export_in_foreground(setup.loaded(), [window], "adhoc")[0].state

    with ThreadPoolExecutor() as pool:
        states = list(pool.map(export, ["2024-05-02", "2024-05-01T18:00", "2024-05-03"]))
    assert states == ["success"] * 3
    assert [value for _, value in staged()] == list(map(str, range(1440)))
