"""DuckDB writes a readings table as CSV to standard output: URL long|wide"""

import sys

import duckdb
from duckdb_extensions import import_extension

url, layout = sys.argv[1:]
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
else:
    columns = ", ".join(f'{number} AS "{point}/{variety}"' for number, point, variety in names)
    query = f"""
        SELECT strftime(ts, '%Y-%m-%dT%H:%M:%S%z') || ':00' AS timestamp, * EXCLUDE (ts)
        FROM (PIVOT source.readings ON series_id IN ({columns}) USING first(value) GROUP BY ts)
        ORDER BY ts"""
database.execute(f"COPY ({query}) TO '/dev/stdout' (FORMAT csv)")
