"""DuckDB exports a readings table.

URL long|wide writes CSV to standard output, and URL parquet|hours|utc-hours FILE writes Parquet.
"""

import sys

import duckdb
from duckdb_extensions import import_extension

HOURS = {
    "hours": "time_bucket(INTERVAL '1 hour', ts, 'Europe/Vienna')",
    # A short cut that is right in Vienna, but not in zones such as India's.
    "utc-hours": "make_timestamptz(epoch_us(ts) // 3600000000 * 3600000000)",
}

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
    if hour := HOURS.get(layout):
        rows = f"""(SELECT series_id, {hour} AS ts, sum(value) AS value FROM {rows}
                    GROUP BY ALL HAVING count(value) = 4)"""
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
