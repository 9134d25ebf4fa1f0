import re
from decimal import Decimal

from dds_pipelines_tests.conftest import REPOSITORY


def test_the_documented_example_runs_once_it_is_installed(gateway, project, tmp_path, monkeypatch):
    section = (REPOSITORY / "docs/connectors.md").read_text().partition("## Your own connector")[2]
    code, package, config = re.findall(r"```\w+.*?\n(.*?)```", section, re.S)[:3]
    group, entry = re.search(r'entry-points\."(.*)"\]\n(.*)', package).groups()
    site = tmp_path / "site"
    (site / "till-1.dist-info").mkdir(parents=True)
    (site / "till.py").write_text(code)
    (site / "till-1.dist-info/METADATA").write_text("Name: till\nVersion: 1\n")
    (site / "till-1.dist-info/entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    monkeypatch.syspath_prepend(site)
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
