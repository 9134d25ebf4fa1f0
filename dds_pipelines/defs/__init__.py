"""Dagster's assets, jobs, schedules and sensors. They import only Dagster's public names."""

from dds_pipelines.defs.data_versions import when_data_changed

__all__ = ["when_data_changed"]
