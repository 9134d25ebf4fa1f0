"""A Dagster data platform that moves business data and proves that it arrived whole."""

__version__ = "0.2.0"
