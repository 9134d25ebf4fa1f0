"""The T-SQL that we would send. No test has a SQL Server to run it."""

from datetime import date
from unittest.mock import MagicMock

import pytest
from sqlalchemy.dialects import mssql

from dds_pipelines.gateways.sources.sql.database import Field
from dds_pipelines.gateways.sources.sql.dialects.generic_types import source_column
from dds_pipelines.gateways.sources.sql.dialects.sql_server import SqlServer


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.setattr("sqlalchemy.inspect", lambda connection: None)
    db = MagicMock()
    db.connection.dialect = mssql.pyodbc.dialect()
    return SqlServer(db, lambda: None)


def field(kind):
    return Field("t0.[day]", source_column("day", kind, "mssql"))


def test_names_and_texts_are_escaped_and_texts_are_unicode(reader):
    assert reader.quote("a]b%") == "[a]]b%]"
    assert reader.literal("Łódź's 5%") == "N'Łódź''s 5%'"


def test_a_bound_is_not_converted_to_a_smalldatetime_which_starts_in_1900(reader):
    assert reader.date_literal(date(1899, 12, 30)) == "CAST('18991230' AS DATETIME2)"


def test_the_year_of_a_datetime_is_not_taken_from_its_text_which_starts_with_the_month(reader):
    assert reader.leading_year(field(mssql.DATETIME())) == "DATEPART(year, t0.[day])"
    assert reader.fiscal_year(field(mssql.DATETIME()), "01-01", None) == "DATEPART(year, t0.[day])"
