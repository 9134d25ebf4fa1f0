"""The manual's example of dagster-dbt, in an environment that adds dbt to ours."""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import version

import pytest
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines_tests.conftest import REPOSITORY
from dds_pipelines_tests.stored import small_project
from dds_pipelines_tests.test_docs import BLOCK

BUILD = """
import dagster as dg, dbt_models
from dds_pipelines.defs import build_definitions
defs = dg.Definitions.merge(dbt_models.defs, build_definitions("."))
graph, model = defs.resolve_asset_graph(), dg.AssetKey("balances")
[parent] = graph.get(model).parent_keys
assert parent.path == ["gateways", "erp", "postings"] and graph.get(parent).is_materializable
assert graph.get(model).automation_condition
assert dg.materialize([dbt_models.models], resources=dbt_models.defs.resources).success
"""


@pytest.mark.services
@pytest.mark.timeout(600)
def test_a_dbt_model_is_built_below_our_asset(project, dds, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", venv := tmp_path / "venv"], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    ours = sysconfig.get_path("purelib")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    wanted = [f"dagster-dbt=={version('dagster-postgres')}", "dbt-core==1.10.*", "dbt-postgres"]
    subprocess.run([venv / "bin/pip", "install", "-qqq", *wanted], check=True)

    small_project.fill(project)
    for _, file, text in BLOCK.findall((REPOSITORY / "docs/later-steps.md").read_text()):
        if file:
            project.write(file, text.encode())
    monkeypatch.chdir(project.root)
    assert dds("dbt", "sources", "analytics/models/sources.yml").code == 0
    database = conninfo_to_dict(project.url)
    environment = os.environ | {
        "PATH": f"{venv}/bin:{os.environ['PATH']}",
        "DBT_HOST": database["host"],
        "DBT_DATABASE": database["dbname"],
        "DO_NOT_TRACK": "1",
    }
    subprocess.run([venv / "bin/python", "-c", BUILD], env=environment, check=True)
    total = "SELECT sum(balance) FROM analytics.balances"
    assert project.sql(total) == project.sql("SELECT sum(amount) FROM postings")
