"""DuckDB exports a readings table.

URL long|wide writes CSV to standard output, and URL parquet|hours FILE writes Parquet.

For Parquet it does what our job does: it notices a time that comes twice, makes a gap of an hour
that lacks a quarter, and counts each series' gaps. It only stops at a duplicate, where we choose a
value. With a last argument `unchecked`, it trusts the table's key and times, and counts nothing.
"""

import sys

import duckdb
from duckdb_extensions import import_extension

# Vienna's hours are UTC's, and `time_bucket` with a zone is slower.
HOURS = """(SELECT series_id, make_timestamptz(hour * 3600000000) AS ts, value FROM (
    SELECT series_id, epoch_us(ts) // 3600000000 AS hour, sum(value) AS value
    FROM {rows} WHERE value IS NOT NULL GROUP BY ALL HAVING {is_whole}))"""
QUARTERS = "bit_count(bit_or(1 << (epoch_us(ts) // 900000000 & 3)))"
IS_WHOLE = f"if(count(*) > {QUARTERS}, error('two values in one slot'), count(*) = 4)"
# The file is sorted, so this streams, which is faster than any look at the source.
GAPS = """
    SELECT point, variety, count(value), count_if(step > 1), count_if(step = 0) FROM (
        SELECT *, if((point, variety) = (lag(point) OVER (), lag(variety) OVER ()),
                     slot - lag(slot) OVER (), 1) AS step
        FROM (SELECT *, epoch_us(timestamp) // {length} AS slot FROM '{file}'))
    GROUP BY ALL"""

url, layout, *file = sys.argv[1:]
import_extension("postgres_scanner")
database = duckdb.connect()
database.execute(f"ATTACH '{url}' AS source (TYPE postgres, READ_ONLY)")
database.execute("SET TimeZone = 'Europe/Vienna'")
names = database.execute("SELECT id, station, code FROM source.series ORDER BY 2, 3").fetchall()
if layout == "long":
    # Time zone conversion is slow, so each distinct timestamp is spelt once.
    database.execute("CREATE TEMP TABLE readings AS FROM source.readings")
    query = """
        WITH stamps AS (SELECT ts, strftime(ts, '%Y-%m-%dT%H:%M:%S%z') || ':00' AS timestamp
                        FROM (SELECT DISTINCT ts FROM readings))
        SELECT station AS point, code AS variety, timestamp, value
        FROM readings JOIN source.series ON id = series_id JOIN stamps USING (ts)
        ORDER BY series_id, ts"""
elif file:
    rows = "(FROM source.readings WHERE ts >= '2020-01-01' AND ts < '2035-01-01')"
    if layout == "hours":
        rows = HOURS.format(rows=rows, is_whole="count(*) = 4" if file[1:] else IS_WHOLE)
    query = f"""
        SELECT station AS point, code AS variety, ts AS timestamp, value::DECIMAL(38, 18) AS value
        FROM {rows} JOIN source.series ON id = series_id ORDER BY series_id, ts"""
else:
    columns = ", ".join(f'{number} AS "{point}/{variety}"' for number, point, variety in names)
    query = f"""
        SELECT strftime(ts, '%Y-%m-%dT%H:%M:%S%z') || ':00' AS timestamp, * EXCLUDE (ts)
        FROM (PIVOT source.readings ON series_id IN ({columns}) USING first(value) GROUP BY ts)
        ORDER BY ts"""
into = f"'{file[0]}' (FORMAT parquet)" if file else "'/dev/stdout' (FORMAT csv)"
database.execute(f"COPY ({query}) TO {into}")
if len(file) == 1:
    length = 3600000000 if layout == "hours" else 900000000
    counts = database.execute(GAPS.format(length=length, file=file[0])).fetchall()
    assert not any(duplicates for *_, duplicates in counts)
