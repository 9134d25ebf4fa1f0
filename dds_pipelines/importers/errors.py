"""Hard errors. Each stops the import and locks the inbox; soft errors are warnings."""

from dds_pipelines.core.errors import PermanentError


class HardError(PermanentError):
    """An error that stops the import and locks the inbox."""

    # The Dagster check that this error fails, if it concerns one table.
    check: str | None = None

    def __init__(self, message: str, table: str | None = None) -> None:
        super().__init__(message)
        self.table = table


class BadDelivery(HardError):
    """The delivery is unreadable, is past a limit, or lacks one of its files."""


class BadHeaders(HardError):
    """A file's header cannot be read, or lacks a column."""

    check, shows_data = "headers", True


class BadRows(HardError):
    """A file has a row that cannot be imported."""

    check, shows_data = "fields", True


class Stopped(HardError):
    """A guard holds the delivery back until an operator accepts it."""

    def __init__(self, message: str, table: str, check: str) -> None:
        super().__init__(message, table)
        self.check = check


class SqlFailed(HardError):
    """The database did not carry out a statement of the import."""

    shows_data = True


class InboxLocked(PermanentError):
    """An import was asked for while the inbox is locked."""

    pass
