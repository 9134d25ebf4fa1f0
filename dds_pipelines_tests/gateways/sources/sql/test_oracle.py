"""The names, types and SQL that we would use for Oracle. No test has a server to run them."""

from datetime import datetime
from unittest.mock import MagicMock

from sqlalchemy.dialects import oracle

from dds_pipelines.gateways.sources.sql.database import Field
from dds_pipelines.gateways.sources.sql.dialects.generic import Alchemy

TYPES = {
    "amount": (oracle.NUMBER(14, 2), "numeric"),
    "id": (oracle.base.INTEGER(), "numeric"),
    "rate": (oracle.FLOAT(), "numeric"),
    "ratio": (oracle.BINARY_DOUBLE(), "double precision"),
    "booked": (oracle.DATE(), "timestamp without time zone"),
    "Mixed": (oracle.VARCHAR2(9), "text"),
}


def test_names_are_the_databases_own_no_type_is_narrowed_and_the_sql_is_oracles(monkeypatch):
    inspector, db = MagicMock(), MagicMock(dialect="oracle")
    inspector.get_table_names.return_value = ["journal"]
    inspector.get_columns.return_value = [{"name": n, "type": t} for n, (t, _) in TYPES.items()]
    inspector.get_pk_constraint.return_value = {"constrained_columns": ["id"]}
    monkeypatch.setattr("sqlalchemy.inspect", lambda connection: inspector)
    db.connection.dialect = oracle.dialect()
    reader = Alchemy(db, lambda: None)
    relation = reader.describe(None, "JOURNAL")
    assert (reader.name_of(relation), relation.primary_key) == ('"JOURNAL"', ["ID"])
    assert [c.name for c in relation.columns] == [
        "AMOUNT",
        "ID",
        "RATE",
        "RATIO",
        "BOOKED",
        "Mixed",
    ]
    assert [c.sql_type for c in relation.columns] == [staged for _, staged in TYPES.values()]
    booked, text = (Field("c", column) for column in relation.columns[-2:])
    assert reader.fiscal_year(booked, "01-01", None) == "EXTRACT(year FROM c)"
    assert "substr(CAST(c AS VARCHAR2(255 CHAR)), 1, 4)" in reader.leading_year(text)
    assert "TO_DATE('2024-01-01 00:00:00'" in reader.is_before(booked, datetime(2024, 1, 1))
    assert "FROM DUAL" in reader.one_row and reader.concat(["a", "b"]) == "(a || b)"
