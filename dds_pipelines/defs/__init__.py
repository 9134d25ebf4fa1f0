"""Dagster's assets, jobs, schedules and sensors. They import only Dagster's public names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
