"""A utility's meter database: substations and large customers, read every quarter of an hour."""

from datetime import datetime, timedelta

from dotenv import set_key

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.storage.connections import Connection, fetch_value

# Enough for a monthly job's last full window on any day.
_HISTORY = timedelta(days=63)
# Station, name, region, kind of site, and its mean load in kW.
_STATIONS = (
    ("UW-101", "Substation Harbour", "North", "substation", 5200),
    ("UW-102", "Substation Old Town", "North", "substation", 3900),
    ("UW-103", "Substation Airfield", "North", "substation", 2400),
    ("UW-201", "Substation Riverside", "South", "substation", 4600),
    ("UW-202", "Substation Vineyards", "South", "substation", 1700),
    ("UW-203", "Substation Rail Yard", "South", "substation", 3100),
    ("KD-7001", "Paper mill", "North", "customer", 1900),
    ("KD-7002", "Cold store", "South", "customer", 640),
)
_VARIETIES = (("active_energy", "kWh"), ("reactive_energy", "kvarh"), ("voltage", "kV"))

_TABLES = """
    CREATE SCHEMA IF NOT EXISTS demo_meters;
    CREATE TABLE demo_meters.series (
        id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        station text NOT NULL, name text NOT NULL, region text NOT NULL, site text NOT NULL,
        mean_load_kw integer NOT NULL, code text NOT NULL, unit text NOT NULL);
    CREATE TABLE demo_meters.readings (
        series_id integer, ts timestamptz, value numeric(12, 3), PRIMARY KEY (series_id, ts))"""

# A morning and an evening peak, quieter weekends, more in winter, and noise from a hash.
_READINGS = """
    WITH shape AS MATERIALIZED (
        SELECT ts, (0.62 + 0.5 / exp(((hour - 10) / 3.5) ^ 2)
                         + 0.6 / exp(((hour - 18.5) / 2.5) ^ 2))
                   * CASE WHEN date_part('isodow', local) > 5 THEN 0.82 ELSE 1 END
                   * (1 + 0.14 * cos(date_part('doy', local) / 58.1)) AS load
        FROM generate_series(%s::timestamptz, %s::timestamptz, '15 min') AS ts,
             timezone('Europe/Vienna', ts) AS local,
             LATERAL (SELECT date_part('epoch', local::time) / 3600) AS clock (hour))
    INSERT INTO demo_meters.readings
    SELECT id, ts, CASE code
        WHEN 'active_energy' THEN mean_load_kw / 4.0 * load * (1 + 0.05 * noise)
        WHEN 'reactive_energy' THEN mean_load_kw / 13.0 * load * (1 + 0.12 * noise)
        ELSE 20.7 - 0.4 * load + 0.04 * noise END
    FROM demo_meters.series, shape,
         LATERAL (SELECT hashint8(date_part('epoch', ts)::bigint * 100 + id) / 2147483648::float8)
             AS hashed (noise)"""


def top_up(project_folder: ProjectFolder, now: datetime) -> None:
    """Create the demo's meters if need be, and add readings up to `now`."""
    with project_folder.connect() as connection, connection.transaction():
        if is_new := fetch_value(connection, "SELECT to_regclass('demo_meters.readings')") is None:
            _create(connection)
        if is_new or not project_folder.variable("DEMO_MONTH"):
            _note_starts(project_folder, now)
        latest = "SELECT max(ts) + '15 min' FROM demo_meters.readings WHERE series_id = 1"
        first = (now - _HISTORY).replace(minute=0, second=0, microsecond=0)
        if (start := fetch_value(connection, latest) or first) <= now:
            connection.execute(_READINGS, [start, now])


def _note_starts(project_folder: ProjectFolder, now: datetime) -> None:
    """The export jobs start by these variables, so that all their partitions have readings."""
    monday = now.date() - timedelta(weeks=6, days=now.weekday())
    for name, value in (("DEMO_MONDAY", str(monday)), ("DEMO_MONTH", f"{now:%Y-%m}")):
        set_key(project_folder.root / ".env", name, value)


def _create(connection: Connection) -> None:
    connection.execute(_TABLES)
    connection.cursor().executemany(
        """INSERT INTO demo_meters.series (station, name, region, site, mean_load_kw, code, unit)
           VALUES (%s, %s, %s, %s, %s, %s, %s)""",
        [(*station, *variety) for station in _STATIONS for variety in _VARIETIES],
    )
