"""Runs the manual's examples. A fence such as ```yaml config/x.yaml names its file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.validation import validate
from dds_pipelines.project import config_models
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CONTRIBUTING.md",
    *sorted((REPOSITORY / "docs").rglob("*.md")),
]
BLOCK = re.compile(r"^```(\w+)(?: (\S.*))?\n((?s:.*?))^```$", re.MULTILINE)
GETTING_STARTED = re.compile(r"^## Getting started\n(.*?)^## ", re.MULTILINE | re.DOTALL)


@pytest.mark.services
@pytest.mark.parametrize(
    "name", ["exports", "gateways", "gateway-verify", "copies", "importers", "connectors"]
)
def test_getting_started_runs_from_top_to_bottom(name, project, dds, empty_database):
    assert dds("init", project.root).code == 0
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "ERP_URL": empty_database}
    section = GETTING_STARTED.search((REPOSITORY / f"docs/{name}.md").read_text())[1]
    for language, file, text in BLOCK.findall(section):
        if file:
            project.write(file, text.encode())
        elif language == "sql":
            # A script that sets a source up, or else a look at the results.
            with connect(project.url if text.startswith("SELECT") else empty_database) as database:
                database.execute(text)
        elif language == "sh":
            subprocess.run(["bash", "-ec", text], cwd=project.root, env=environment, check=True)
    assert project.sql("SELECT DISTINCT state FROM dds.runs") == [("success",)]


def test_every_config_example_is_valid(tmp_path):
    checked = 0
    for page in PAGES:
        for _, file, text in BLOCK.findall(page.read_text()):
            for pattern, model in config_models().items():
                if file and Path(file).match(f"config/{pattern}.yaml"):
                    (tmp_path / "example.yaml").write_text(text)
                    document = read_document(tmp_path / "example.yaml", file)
                    validate(model, document, f"{page.name}: {file}", lambda _: "postgresql://a/b")
                    checked += 1
    assert checked > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
