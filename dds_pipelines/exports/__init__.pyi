from .access.classification import Catalogs, RunClassifier
from .access.permission import ExportRefused
from .calculation.plan import NameClash, plan_export
from .config.activation import set_active
from .config.loader import ConfigLoader
from .config.spec import BlockSpec, ExportSpec, Search, TemplateSpec
from .draft.writing import draft_export
from .flow import FLOW
from .job import ExportJob
from .preview import Preview, preview_export
from .run import Exporter, export_in_foreground
from .schedule.claims import (
    backfill_windows,
    missing_ranges,
    recent_windows,
    request_runs,
    runs_within,
)
from .schedule.coverage import Coverage, coverage, window_of
from .schedule.late_data import recheck_incomplete, request_missing, revise
from .schedule.watchlist import jobs_due, take_watched
from .series.arrow_setup import prepare_arrow
from .sources.catalog import Block, EmptyBlock, Series, search
from .sources.readers import Sources
from .sources.request import Unwatched
from .sources.slow_catalogs import catalog_wait_seconds
from .targets.publications import ExportedFile, exported_file
from .targets.row_security import reclassify, secure_tables

__all__ = [
    "FLOW",
    "Block",
    "BlockSpec",
    "Catalogs",
    "ConfigLoader",
    "Coverage",
    "EmptyBlock",
    "ExportJob",
    "ExportRefused",
    "ExportSpec",
    "ExportedFile",
    "Exporter",
    "NameClash",
    "Preview",
    "RunClassifier",
    "Search",
    "Series",
    "Sources",
    "TemplateSpec",
    "Unwatched",
    "backfill_windows",
    "catalog_wait_seconds",
    "coverage",
    "draft_export",
    "export_in_foreground",
    "exported_file",
    "jobs_due",
    "missing_ranges",
    "plan_export",
    "prepare_arrow",
    "preview_export",
    "recent_windows",
    "recheck_incomplete",
    "reclassify",
    "request_missing",
    "request_runs",
    "revise",
    "runs_within",
    "search",
    "secure_tables",
    "set_active",
    "take_watched",
    "window_of",
]
