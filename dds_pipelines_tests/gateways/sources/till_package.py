"""The connector that docs/connectors.md shows, as an installed package."""

import re

from dds_pipelines_tests.conftest import REPOSITORY


def install_till(site):
    """Returns the documented gateway file."""
    section = (REPOSITORY / "docs/connectors.md").read_text().partition("## Your own connector")[2]
    code, package, config = re.findall(r"```\w+.*?\n(.*?)```", section, re.S)[:3]
    group, entry = re.search(r'entry-points\."(.*)"\]\n(.*)', package).groups()
    (site / "till-1.dist-info").mkdir(parents=True)
    (site / "till.py").write_text(code)
    (site / "till-1.dist-info/METADATA").write_text("Name: till\nVersion: 1\n")
    (site / "till-1.dist-info/entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    return config
