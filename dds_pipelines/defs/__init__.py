"""Dagster's assets, jobs, schedules and sensors. They import only Dagster's public names."""
