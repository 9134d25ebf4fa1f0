import pytest

from dds_pipelines.storage.connections import connect

POSTINGS = """
    CREATE TABLE postings (
        id integer PRIMARY KEY, tenant text, day date, amount numeric(12,2), note text);
    INSERT INTO postings VALUES
        (1, 'a', '2023-05-01', 10.00, 'one'), (2, 'a', '2024-05-01', 20.50, 'two'),
        (3, 'a', '2024-06-01', -5.10, 'three'), (4, 'b', '2023-05-01', 40.00, 'four'),
        (5, 'b', '2024-05-01', 50.00, 'five')"""


class Erp:
    """A PostgreSQL source, and the gateway `erp` that mirrors it."""

    def __init__(self, project, dds, url):
        self.project, self.dds, self.url = project, dds, url
        self.connection = connect(url)

    def sql(self, query, parameters=None):
        cursor = self.connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None

    def configure(self, tables=None, name="erp", **fields):
        document = {
            "source_id": 1,
            "source": {"kind": "sql", "url": self.url},
            "tenants": {"column": "tenant"},
            "datasets": {"books": tables or {"postings": {"date_column": "day"}}},
        }
        chosen = {key: value for key, value in (document | fields).items() if value is not None}
        return self.project.write(f"config/gateways/{name}.yaml", chosen)

    def run(self, *options, name="erp", code=0):
        result = self.dds("gateway", "run", name, "--json", *options)
        assert result.code == code, result.err
        return result

    def outcomes(self, *options, table=None, **expected):
        slices = self.run(*options, **expected).json["slices"]
        return {
            (s["tenant"], s["fiscal_year"]): s["outcome"]
            for s in slices
            if table in (None, s["table"])
        }

    def loaded(self, *options, **expected):
        return {key for key, how in self.outcomes(*options, **expected).items() if how == "loaded"}

    def checks(self, *options, table="postings", name="erp"):
        """What an inventory says of the table's slices."""
        result = self.dds("gateway", "inventory", name, "--tables", "--json", *options)
        assert result.code == 0, result.err
        lines = [line for line in result.json["inventory"] if line["table"] == table]
        return {(line["tenant"], line["fiscal_year"]): line["check"] for line in lines}

    def troubles(self, *options, **more):
        return {key: how for key, how in self.checks(*options, **more).items() if how != "passed"}

    def health(self, name="erp"):
        [job] = (job for job in self.dds("status", "--json").json["jobs"] if job["name"] == name)
        return job

    def staged(self, columns="id", table="postings"):
        rows = self.project.sql(f'SELECT {columns} FROM staging."{table}" ORDER BY 1')
        return [row[0] if len(row) == 1 else row for row in rows]

    def types(self, table="postings"):
        query = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        return dict(self.project.sql(query, [f'staging."{table}"']))


@pytest.fixture
def source(project, dds, empty_database):
    erp = Erp(project, dds, empty_database)
    with erp.connection:
        yield erp


@pytest.fixture
def erp(source):
    """Five postings of the tenants a and b in 2023 and 2024, not yet loaded."""
    source.sql(POSTINGS)
    source.configure()
    return source
