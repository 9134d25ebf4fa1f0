from decimal import Decimal

from dds_pipelines_tests.gateways.connectors.till_package import install_till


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
