from decimal import Decimal

import pyarrow as pa
import pytest

from dds_pipelines.gateways.connector import Rows
from dds_pipelines.gateways.sources.files.connector import FilesConnector
from dds_pipelines.tabular.columns import Column
from dds_pipelines_tests.gateways.sources.till_package import install_till


def test_the_documented_example_runs_once_it_is_installed(gateway, project, tmp_path, monkeypatch):
    config = install_till(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    project.write("config/gateways/g.yaml", config)
    project.write("tills/north/2024.log", "0001 9.10\n0002 -1.05\n")
    project.write("tills/south/2025.log", "0001 3\n")

    assert gateway.run() == {
        ("receipts", "north", 2024): "loaded",
        ("receipts", "south", 2025): "loaded",
    }
    assert gateway.rows("receipts", "number, total, _tenant") == [
        ("0001", 3, "south"),
        ("0001", Decimal("9.10"), "north"),
        ("0002", Decimal("-1.05"), "north"),
    ]


@pytest.fixture
def deliver(gateway, project, monkeypatch):
    """Makes a connector yield one batch for each value, in a column of that value's type."""

    def arrange(name, *values):
        def read(*_):
            for kind, value in values:
                yield Rows([Column(name, kind)], pa.record_batch({name: [value]}))

        project.write("data/items.csv", "id\n1\n")
        source, table = {"kind": "files", "path": "data"}, {"columns": {"id": "integer"}}
        document = {"source_id": 1, "source": source, "datasets": {"all": {"items": table}}}
        project.write("config/gateways/g.yaml", document)
        monkeypatch.setattr(FilesConnector, "read", read)

    return arrange


def test_a_new_column_may_turn_from_integers_to_decimals(gateway, deliver):
    deliver("price", ("integer", 2), ("decimal", "0.50"), ("integer", 3))
    gateway.run()
    assert gateway.rows("items", "price") == [(Decimal("0.50"),), (2,), (3,)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", [("integer", 2), ("decimal", "0.50")]),
        ("weight", [("float", 0.5), ("integer", 2**53 + 1)]),
    ],
)
def test_a_column_that_changes_its_type_in_another_way_is_refused(gateway, deliver, name, values):
    deliver(name, *values)
    gateway.run(code=1)
    assert "Declare its type" in gateway.log


def test_a_connector_that_cannot_list_its_tenants_fails_in_words(
    gateway, project, tmp_path, monkeypatch
):
    project.write("config/gateways/g.yaml", install_till(tmp_path / "site"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    for command in ("run", "inventory"):
        result = gateway.dds("gateway", command, "g")
        assert result.code == 1
        assert "The connector failed: FileNotFoundError" in result.err
