"""Dagster's assets, jobs, schedules, sensors and processes."""
