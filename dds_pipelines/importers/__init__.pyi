from .adoption.adopt import adopt_table
from .adoption.request import Adoption
from .config.drafting import draft_layout
from .config.loader import importer_names, load_importer, load_importers, require_importer
from .config.spec import FileSpec
from .corrections import undo_delivery
from .delivery.inbox import Delivery, Inbox
from .flow import FLOW
from .history.diff import Diff, RowChange
from .importer import SENSOR, Importer, unlock_advice
from .queries import HistoryReader, Imported, Version, read_history, table_named, unique_key
from .run import ImportRequest, dry_run, import_deliveries
from .status import importer_status, inbox_state, unlock, unlock_with_date

__all__ = [
    "FLOW",
    "SENSOR",
    "Adoption",
    "Delivery",
    "Diff",
    "FileSpec",
    "HistoryReader",
    "ImportRequest",
    "Imported",
    "Importer",
    "Inbox",
    "RowChange",
    "Version",
    "adopt_table",
    "draft_layout",
    "dry_run",
    "import_deliveries",
    "importer_names",
    "importer_status",
    "inbox_state",
    "load_importer",
    "load_importers",
    "read_history",
    "require_importer",
    "table_named",
    "undo_delivery",
    "unique_key",
    "unlock",
    "unlock_advice",
    "unlock_with_date",
]
