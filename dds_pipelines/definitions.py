"""The Dagster code location."""

from dds_pipelines.config.home import Home
from dds_pipelines.orchestration.build import build_definitions

defs = build_definitions(Home.find())
