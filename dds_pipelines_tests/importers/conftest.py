import io
import zipfile
from datetime import UTC, datetime

import pytest

OPEN = datetime(2999, 12, 31, tzinfo=UTC)
COLUMNS = {"Id": {"on_error": "fail"}, "Name": {}, "Since": {"type": "date"}}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    """`members` maps names to text or bytes. Text alone is units.csv."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        members = members if isinstance(members, dict) else {"units.csv": members}
        for name, content in members.items():
            data = content.encode("utf-8-sig") if isinstance(content, str) else content
            archive.writestr(name, data)
    return buffer.getvalue()


def units(*rows, header="Id;Name;Since"):
    return "".join(f"{line}\r\n" for line in (header, *rows))


def many(count, name="unit"):
    return units(*(f"{number};{name};2020-01-01" for number in range(count)))


class Register:
    """The importer `register`, by default with one file, units.csv, for the table Units."""

    def __init__(self, project, dds):
        self.project, self.dds = project, dds
        self.inbox = project.root / "var/inbox/register"
        self.layout()
        self.properties()

    def layout(self, others=None, top=None, **file):
        file = {"table": "Units", "key": ["Id"], "columns": COLUMNS} | file
        files = {"units.csv": file} | (others or {})
        self.project.write("config/importers/register/layout.yaml", {"files": files} | (top or {}))

    def properties(self, *lines, period=0):
        text = "\n".join([f"sdm.stabilizationPeriod={period}", *lines])
        self.project.write("config/importers/register/config.properties", text)

    def deliver(self, members, name="delivery.zip"):
        content = members if isinstance(members, bytes) else zipped(members)
        return self.project.write(f"var/inbox/register/{name}", content)

    def run(self, *arguments):
        return self.dds("import", "run", "register", "--json", *arguments)

    def load(self, members, name="delivery.zip"):
        """Imports a delivery that must succeed, and returns its result."""
        self.deliver(members, name)
        result = self.run()
        assert result.code == 0, result.err
        return result.json["deliveries"][-1]

    def counts(self, members, name="delivery.zip"):
        table = self.load(members, name)["tables"][0]
        return table["new"], table["changed"], table["closed"]

    def refuse(self, members, name="delivery.zip"):
        """Imports a delivery that must be a hard error, and returns the message."""
        before, path = self.everything(), self.deliver(members, name)
        result = self.run()
        assert result.code == 1 and "Traceback" not in result.err
        assert path.exists() and self.is_locked
        assert self.everything() == before
        return result.json["deliveries"][-1]["error"]

    def unlock(self, *arguments):
        result = self.dds("import", "unlock", "register", *arguments)
        assert result.code == 0, result.err

    def status(self):
        result = self.dds("import", "status", "register")
        return result.code, *result.out.splitlines()

    @property
    def is_locked(self):
        return (self.inbox / "LOCKED").exists()

    def log(self, suffix=""):
        return (self.project.root / f"var/logs/register{suffix}.log").read_text()

    def everything(self):
        tables = self.project.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'register'")
        query = 'SELECT t::text FROM register."{}" t ORDER BY 1'
        return {table: self.project.sql(query.format(table)) for (table,) in tables}

    def select(self, columns, source="Units"):
        quoted = ", ".join(f'"{column}"' for column in columns)
        return self.project.sql(f'SELECT {quoted} FROM register."{source}" ORDER BY {quoted}')

    def current(self, *columns):
        return self.select(columns or ("Id", "Name"), "Units_current")

    def as_of(self, time, columns='"Id", "Name"'):
        query = f'SELECT {columns} FROM register."Units_as_of"(%s) ORDER BY {columns}'
        return self.project.sql(query, [time])


@pytest.fixture
def register(project, dds):
    return Register(project, dds)
