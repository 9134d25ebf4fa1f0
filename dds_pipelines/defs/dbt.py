"""The staging and history tables as dbt sources, under the keys of their assets."""

from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg
import yaml

from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.defs.build import wire_project
from dds_pipelines.defs.wiring import Wiring
from dds_pipelines.project import Project
from dds_pipelines.runs.dagster_names import dagster_name, slug

_HEADER = "# Written by `dds dbt sources`. Run that again when tables have been added.\n"


def dbt_sources(project: Project, key_prefix: str = "") -> str:
    """A sources file with one source for each gateway and importer."""
    if broken := [job for job in project.broken if job.flow != "export"]:
        raise InvalidConfig(*(problem for job in broken for problem in job.problems))
    prefix = [slug(part) for part in key_prefix.split("/") if part]
    sources = [
        {
            "name": dagster_name(wiring.job),
            "schema": _as_identifier(schema),
            "quoting": {"schema": True, "identifier": True},
            "tables": list(_tables(wiring, schema, prefix)),
        }
        for wiring in wire_project(project)[0]
        if (schema := getattr(wiring.job, "schema", None))
    ]
    document = {"version": 2, "sources": sources}
    return _HEADER + yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _tables(wiring: Wiring, schema: str, prefix: Sequence[str]) -> Iterator[dict[str, Any]]:
    assets = (a for a in wiring.definitions.assets or () if isinstance(a, dg.AssetsDefinition))
    for spec in sorted((spec for asset in assets for spec in asset.specs), key=lambda s: s.key):
        table = spec.metadata["dagster/table_name"].removeprefix(f"{schema}.")
        yield {
            "name": spec.key.path[-1],
            "identifier": _as_identifier(table),
            "config": {"meta": {"dagster": {"asset_key": [*prefix, *spec.key.path]}}},
        }


def _as_identifier(name: str) -> str:
    """dbt reads the file as a Jinja template, and puts quotes around a name without escaping."""
    return name.replace('"', '""').replace("{", "{{ '{' }}")
