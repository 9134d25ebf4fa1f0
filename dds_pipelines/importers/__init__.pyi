from .config.drafting import draft_layout
from .config.loader import importer_names, load_importer, load_importers, require_importer
from .config.spec import FileSpec
from .delivery.inbox import Delivery, Inbox
from .flow import FLOW
from .importer import SENSOR, Importer, unlock_advice
from .run import Request, dry_run, import_deliveries
from .status import importer_status, inbox_state, unlock

__all__ = [
    "FLOW",
    "SENSOR",
    "Delivery",
    "FileSpec",
    "Importer",
    "Inbox",
    "Request",
    "draft_layout",
    "dry_run",
    "import_deliveries",
    "importer_names",
    "importer_status",
    "inbox_state",
    "load_importer",
    "load_importers",
    "require_importer",
    "unlock",
    "unlock_advice",
]
