"""Hard errors. Each stops the import and locks the inbox; soft errors are warnings."""

from dds_pipelines.core.errors import PermanentError


class HardError(PermanentError):
    # The Dagster check that this error fails, if it concerns one table.
    check: str | None = None

    def __init__(self, message: str, table: str | None = None) -> None:
        super().__init__(message)
        self.table = table


class BadDelivery(HardError):
    """Unreadable, past a limit, or without one of its files."""


class BadHeaders(HardError):
    check, shows_data = "headers", True


class BadRows(HardError):
    check, shows_data = "fields", True


class Stopped(HardError):
    """A guard holds the delivery back until an operator accepts it."""

    def __init__(self, message: str, table: str, check: str) -> None:
        super().__init__(message, table)
        self.check = check


class SqlFailed(HardError):
    shows_data = True


class InboxLocked(PermanentError):
    pass
